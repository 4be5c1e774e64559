"""Bring stored weights into the shapes of a model's parameters."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..._layers.experts import STORED_PROJECTIONS
from ..._layers.kinds import form_of, weight_names
from ..._layers.packed import Form
from ..deferred import Deferred
from .dialects.source import Nvfp4

_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj)\.(weight|bias)")
# ComfyUI and ModelOpt pad with fewer rows than this, and fewer columns.
_PADDING = (16, 32)


class _Forms:
    """Finds a parameter's form by the end of its name, since a checkpoint may begin the name differently."""

    def __init__(self, model: nn.Module) -> None:
        self._by_ending: dict[str, Form] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for name in weight_names(module):
                self._by_ending |= dict.fromkeys(_endings(f"{prefix}.{name}"), form_of(module, name))

    def get(self, key: str) -> Form | None:
        return next(filter(None, map(self._by_ending.get, _endings(key))), None)


def _endings(key: str) -> list[str]:
    components = key.strip(".").split(".")
    return [".".join(components[start:]) for start in range(max(len(components) - 1, 1))]


def fitted(state: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Stack experts that are stored one by one, and transpose the NVFP4 weights of transposed layers."""
    forms = _Forms(model)
    result = {key: _oriented(key, tensor, forms.get(key)) for key, tensor in state.items()}
    # This has the key of each expert, by its module, "weight" or "bias", and its projection.
    experts: dict[tuple[str, str], dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for found in filter(None, map(_ONE_EXPERT.fullmatch, state)):
        experts[found[1], found[4]][found[3]][int(found[2])] = found[0]
    for (module, part), keys in experts.items():
        for name, pieces in STORED_PROJECTIONS.items():
            form = forms.get(f"{module}.{name}")
            # Any other number of experts is left to transformers, which may divide them among modules.
            if not form or any(sorted(keys[piece]) != list(range(form.shape[0])) for piece in pieces):
                continue
            stack = _stacked([keys[piece][each] for each in range(form.shape[0]) for piece in pieces], result)
            stack = form.from_halves(stack) if len(pieces) == 2 else stack
            if part == "bias":
                result[f"{module}.{name}_bias"] = stack
            else:
                result[f"{module}.{name}"] = form.as_rows(stack)
    return result


def _oriented(key: str, tensor: Tensor, form: Form | None) -> Tensor:
    source = _nvfp4_source(tensor)
    if not source or not form or tensor.ndim != len(form.shape):
        return tensor
    if form.is_interleaved and source.is_restacked:
        raise ValueError(
            f"{key} does not say whether its gate and up rows alternate, as this model's do: "
            "use a checkpoint that holds the experts one by one"
        )
    has_halves = tensor.ndim == 3 and len(tensor) == 2 * form.shape[0]
    return form.as_rows(form.from_halves(tensor) if has_halves else tensor)


def _stacked(keys: list[str], state: dict[str, Tensor]) -> Tensor:
    tensors = [state.pop(key) for key in keys]
    for key, tensor in zip(keys, tensors, strict=True):
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"{key} is {tuple(tensor.shape)} and {keys[0]} is {tuple(tensors[0].shape)}, but experts "
                "need one shape: use an undamaged copy of the checkpoint"
            )
    return torch.stack(tensors)


def without_padding(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Drop the rows and columns of zeros that a tool added to an NVFP4 matrix."""
    source = _nvfp4_source(tensor)
    if not source or tensor.shape == shape or not tensor.ndim == len(shape) == 2:
        return tensor
    (rows, cols), extra = shape, (tensor.shape[0] - shape[0], tensor.shape[1] - shape[1])
    if not all(0 <= count < most for count, most in zip(extra, _PADDING, strict=True)):
        return tensor
    return tensor if tensor[rows:].any() or tensor[:, cols:].any() else tensor[:rows, :cols]


def _nvfp4_source(tensor: Tensor) -> Nvfp4 | None:
    source = tensor.sources()[0] if isinstance(tensor, Deferred) else None
    return source if isinstance(source, Nvfp4) else None
