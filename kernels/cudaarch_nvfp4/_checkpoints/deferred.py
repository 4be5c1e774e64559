"""Tensors that are not read yet, and that record how a library rearranges them.

transformers renames, stacks, joins and splits a checkpoint's tensors in ways that differ for each family.
Given these in place of weights, it does all that without data. The record then tells which rows of which
stored matrix make up each parameter, so packed weights can follow without being dequantized.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _torch_private
from .._torch_private import map_tensors

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)
_CAST = _aten._to_copy.default
_COPIES = (_aten.cat.default, _aten.stack.default, _aten.clone.default)


class Source(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    def values(self) -> Tensor: ...


class _Step(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    output: int


class _Held(NamedTuple):
    shape: torch.Size
    tensor: Tensor

    def values(self) -> Tensor:
        return self.tensor


class RowMap(NamedTuple):
    sources: list[Any]
    numbers: Tensor
    """Each element has the number of its row, counted through all sources. Along a row the stride is 0."""


class Deferred(Tensor):
    _origin: Source | _Step
    __torch_function__ = _torch_private.no_function_override  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, origin: Source | _Step) -> Any:
        tensor: Any = _torch_private.tensor_without_memory(cls, like, torch.device("cpu"))
        tensor._origin = origin
        return tensor

    def __init__(self, like: Tensor, origin: Source | _Step) -> None:
        pass

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype) -> Deferred:
        return cls(torch.empty(source.shape, dtype=dtype, device="meta"), source)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Some models clear a row of a weight that was loaded, such as the embedding of padding.
        if written := _torch_private.written_by(func, args, kwargs):
            real = {id(each): each._held() for each in written if isinstance(each, cls)}
            args, kwargs = map_tensors(
                cls, lambda each: real[id(each)] if id(each) in real else each.read(), (args, kwargs)
            )
            func(*args, **kwargs)
            return written[0]
        if (
            result := func.decompose(*args, **kwargs) if func.is_view else NotImplemented
        ) is not NotImplemented:
            return result
        is_cast = func is _CAST and kwargs.get("device") in (None, torch.device("cpu"))
        if not (func.is_view or is_cast or func in _RESHAPES or func in _COPIES):
            args, kwargs = map_tensors(cls, cls.read, (args, kwargs))
            return func(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        shapes = func(*map_tensors(Tensor, _on_meta, args), **kwargs)
        if isinstance(shapes, Tensor):
            return cls(shapes, _Step(func, args, kwargs, 0))
        return [cls(each, _Step(func, args, kwargs, output)) for output, each in enumerate(shapes)]

    def read(self) -> Tensor:
        """Read the sources on the CPU, and repeat the recorded steps."""
        if isinstance(step := self._origin, _Step):
            return _repeat(step, map_tensors(Deferred, Deferred.read, step.args))
        return step.values().to(self.dtype)

    def _held(self) -> Tensor:
        """Read the values now and keep them, so that a write to them, or to a view of them, lasts."""
        if isinstance(step := self._origin, _Step) and step.operator.is_view:
            return _repeat(step, map_tensors(Deferred, Deferred._held, step.args))
        if not isinstance(self._origin, _Held):
            self._origin = _Held(self.shape, self.read().contiguous())
        return self._origin.tensor

    def sources(self) -> list[Any]:
        if not isinstance(step := self._origin, _Step):
            return [step]
        inputs = (each for each in _torch_private.leaves(step.args) if isinstance(each, Deferred))
        return list({id(source): source for each in inputs for source in each.sources()}.values())

    def row_map(self) -> RowMap | None:
        """Return where each row comes from, or None if the steps do not keep the sources' rows whole."""
        sources, numbered, count = self.sources(), {}, 0
        for source in sources:
            rows = source.shape[:-1]
            numbered[id(source)] = (
                torch.arange(count, count + rows.numel()).view(*rows, 1).expand(source.shape)
            )
            count += rows.numel()
        width = sources[0].shape[-1]
        try:
            return RowMap(sources, self._numbers(lambda source: numbered[id(source)], width))
        except _BrokenRowsError:
            return None

    def _numbers(self, of_source: Callable[[Source], Tensor], width: int) -> Tensor:
        def of_input(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Deferred):
                raise _BrokenRowsError
            return tensor._numbers(of_source, width)

        if not isinstance(step := self._origin, _Step):
            numbers = of_source(step)
        elif step.operator is _CAST:
            numbers = of_input(step.args[0])
        elif step.operator in _COPIES:
            # One column stands for the whole row, so that the copy is small.
            column = _repeat(
                step, map_tensors(Tensor, lambda each: _column(of_input(each), width), step.args)
            )
            if [pair for pair in zip(column.shape, self.shape, strict=True) if pair[0] != pair[1]] != [
                (1, width)
            ]:
                raise _BrokenRowsError
            numbers = column.expand(self.shape)
        else:
            numbers = _repeat(step, map_tensors(Tensor, of_input, step.args))
        _column(numbers, width)
        return numbers

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"


class _BrokenRowsError(Exception):
    pass


def _column(numbers: Tensor, width: int) -> Tensor:
    for dim, size_and_stride in enumerate(zip(numbers.shape, numbers.stride(), strict=True)):
        if size_and_stride == (width, 0):
            return numbers.narrow(dim, 0, 1)
    raise _BrokenRowsError


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _repeat(step: _Step, args: Sequence[Any]) -> Tensor:
    # The real strides may differ from those that the view was recorded with.
    operator = torch.reshape if step.operator in _RESHAPES else step.operator
    result = operator(*args, **step.kwargs)
    return result if isinstance(result, Tensor) else result[step.output]
