"""Run a model on sample batches, and record the inputs of each weight that will be converted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._layers import offloading
from .._layers.experts import DOWN, PackedExperts, bias_of, first_projection
from .._layers.kinds import form_of, kind_of
from .._operations.functional import global_scale
from .._torch_private import map_tensors
from .progress import progress
from .selection import Layer

Calibration = Iterable[Any] | Callable[[], object]

# Each matrix counts this many more tokens of even importance, or an expert that saw two would fit only those.
_PRIOR_TOKENS = 4


@dataclass
class Inputs:
    """What one matrix was multiplied by."""

    squares: Tensor
    """This is the sum over all tokens, for each feature."""
    tokens: int
    global_scale: Tensor

    @property
    def importance(self) -> Tensor:
        return self.squares + self.squares.mean() * (_PRIOR_TOKENS / self.tokens)


class Observed:
    """The inputs of each matrix, by its module, its parameter and its expert."""

    def __init__(self) -> None:
        self._inputs: dict[tuple[nn.Module, str, int], Inputs] = {}

    def __bool__(self) -> bool:
        return bool(self._inputs)

    def of(self, module: nn.Module, name: str, expert: int) -> Inputs | None:
        return self._inputs.get((module, name, expert))

    def add(self, module: nn.Module, name: str, expert: int, x: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1]).float() if x.numel() else x
        if x.numel():
            seen = Inputs(x.square().sum(dim=0), len(x), global_scale(x))
            if earlier := self.of(module, name, expert):
                largest = torch.maximum(seen.global_scale, earlier.global_scale)
                seen = Inputs(seen.squares + earlier.squares, seen.tokens + earlier.tokens, largest)
            self._inputs[module, name, expert] = seen


def observe(model: nn.Module, layers: Sequence[Layer], calibration: Calibration) -> Observed:
    observed = Observed()
    with ExitStack() as undo, torch.no_grad():
        for layer in layers:
            hook = partial(_record, observed, model, layer.names[0])
            undo.enter_context(layer.module.register_forward_pre_hook(hook, with_kwargs=True))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        _run(model, calibration)
    if layers and not observed:
        raise ValueError(
            "calibration reached no layer: give it at least one batch, or a function that runs the model"
        )
    return observed


def _run(model: nn.Module, calibration: Calibration) -> None:
    if callable(calibration):
        calibration()
        return
    key, first = next(model.named_parameters())
    device = offloading.place_of(model, key, first)
    batches = [calibration] if isinstance(calibration, Tensor | Mapping | str) else calibration
    for batch in progress(batches, "Calibrating", "batch"):
        if isinstance(batch, str):
            raise TypeError(
                "calibration takes the model's inputs, not text: pass tokenizer(text, return_tensors='pt')"
            )
        named = dict(batch) if isinstance(batch, Mapping) else {}
        positional = () if named else batch if isinstance(batch, tuple | list) else (batch,)
        positional, named = map_tensors(Tensor, lambda tensor: tensor.to(device), (positional, named))
        model(*positional, **named)


def _record(
    observed: Observed, model: nn.Module, name: str, module: nn.Module, args: Any, kwargs: Any
) -> None:
    kind = kind_of(module)
    assert kind is not None
    if not issubclass(kind, PackedExperts):
        x = args[0] if args else next(iter(kwargs.values()))
        # A subclass may rearrange its input before it multiplies.
        if x.shape[-1] == form_of(module, "weight").shape[-1]:
            observed.add(module, "weight", 0, x)
        return
    x, ids = kind.routes(module, *args, **kwargs)
    first, bias = first_projection(module), bias_of(module, first_projection(module))
    weights = form_of(module, first).as_rows(
        offloading.value_of(model, f"{name}.{first}", getattr(module, first))
    )
    bias = None if bias is None else offloading.value_of(model, f"{name}.{first}_bias", bias).to(x)
    for expert in sorted(set(torch.unique(ids).tolist()).intersection(range(len(weights)))):
        tokens = x[(ids == expert).any(dim=1)]
        # The module does not show the input of its second projection, so that is computed again.
        projected = nn.functional.linear(
            tokens, weights[expert].to(x), None if bias is None else bias[expert]
        )
        observed.add(module, first, expert, tokens)
        observed.add(module, DOWN, expert, kind.activate(module, projected))
