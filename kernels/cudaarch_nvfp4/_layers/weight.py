"""The tensor that a converted layer shows in place of its parameter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _torch_private
from .._checks import PACKAGE
from .._experts import QuantizedExperts
from .._tensor import QuantizedTensor
from .packed import Packed

_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
# These read memory without an operator.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__, Tensor.__reduce_ex__}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class PackedWeight(Tensor):
    """A read-only tensor with the parameter's shape and type, which has no memory of its own.

    A product with it runs the NVFP4 kernels, and any other operation gets dequantized values. Its views are
    read-only too, since a write to a temporary copy would be lost without a word.
    """

    _packed: Packed
    _quantizes_inputs: bool | None
    # transformers fills each tensor that lacks this mark with random values.
    _is_hf_initialized = True

    @staticmethod
    def __new__(cls: Any, packed: Packed, quantizes_inputs: bool | None, view: Tensor | None = None) -> Any:
        form = packed.form
        like = (
            form.as_rows(torch.empty(form.shape, dtype=form.dtype, device="meta")) if view is None else view
        )
        weight: Any = _torch_private.tensor_without_memory(cls, like, packed.quantized.device)
        # With this mark it counts as an nn.Parameter, which `Module.get_parameter` insists on.
        weight._is_param = view is None
        weight._packed, weight._quantizes_inputs = packed, quantizes_inputs
        return weight

    def __init__(self, packed: Packed, quantizes_inputs: bool | None, view: Tensor | None = None) -> None:
        pass

    @property
    def quantized(self) -> QuantizedTensor | QuantizedExperts | None:
        """The packed matrix, if this is a layer's whole weight and no AWQ factors change its values."""
        packed = self._packed
        is_whole = self._is_matrix(packed.form.is_transposed) and packed.input_factors is None
        return packed.quantized if is_whole else None

    def _is_matrix(self, is_transposed: bool) -> bool:
        """Tell whether this view is the whole `[N, K]` matrix, or its transpose."""
        shape, step = self._packed.form.shape, -1 if is_transposed else 1
        return len(shape) == 2 and (self.shape[::step], self.stride()[::step]) == (shape, (shape[1], 1))

    def _values(self) -> Tensor:
        form = self._packed.form
        dense = form.as_rows(self._packed.values()).contiguous()
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch_private.no_subclass_functions():
            is_linear = func is torch.nn.functional.linear
            if (is_linear or (func in _PRODUCTS and not kwargs)) and len(args) > 1:
                x, weight, bias, *_ = *args, kwargs.get("bias")
                is_ours = isinstance(weight, cls) and not isinstance(x, cls)
                if is_ours and weight._is_matrix(is_transposed=not is_linear) and x.dtype != torch.float64:
                    return weight._packed.multiply(x, bias, weight._quantizes_inputs)
            if func in _READERS:
                return func(args[0]._values(), *args[1:], **kwargs)
            if func == _SET_DATA and isinstance(args[0], cls):
                _refuse_write()
            if func is Tensor.data_ptr:
                raise RuntimeError("an NVFP4 weight has no dense memory to point to: pass weight.clone()")
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in _torch_private.written_by(func, args, kwargs)):
            _refuse_write()
        # In inference mode, operators such as `to` arrive whole, and it is not yet known if they copy.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and func is not torch.ops.aten.view.dtype and isinstance(base := args[0], cls):
            shape = torch.empty(base._packed.form.shape, dtype=base.dtype, device="meta")
            views = func(
                shape.as_strided(base.shape, base.stride(), base.storage_offset()), *args[1:], **kwargs
            )
            return _torch_private.map_tensors(
                Tensor, lambda view: cls(base._packed, base._quantizes_inputs, view), views
            )
        args, kwargs = _torch_private.map_tensors(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        "an NVFP4 weight cannot be changed in place, since rounding would lose a small change. To merge a "
        f"LoRA or edit weights, call {PACKAGE}.dequantize_model first, and quantize_model afterwards"
    )
