"""The stored form of quantized weights: three tensors, and one that records their format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Each kind is written in the oldest format that can hold it, so that older releases read what they can.
TENSOR_FORMAT, EXPERTS_FORMAT = 1, 2
_READERS = {TENSOR_FORMAT: "QuantizedTensor", EXPERTS_FORMAT: "QuantizedExperts"}
# No other library uses these names, so none can read the tensors with its own conventions.
STORED_TENSORS = ("nvfp4_data", "nvfp4_scales", "nvfp4_global_scale")
STORED_FORMAT = "nvfp4_format"
# A layer stores these only if it has them.
STORED_EXTRAS = ("nvfp4_input_scale", "nvfp4_input_factors")


class Stored(NamedTuple):
    parts: Sequence[Tensor]
    """These are the tensors that `STORED_TENSORS` names."""
    hi_first: bool
    swizzled: bool


def write(stored: Stored, number: int, prefix: str) -> dict[str, Tensor]:
    state = {prefix + name: part.detach() for name, part in zip(STORED_TENSORS, stored.parts, strict=True)}
    record = [number, stored.hi_first, stored.swizzled]
    return state | {prefix + STORED_FORMAT: torch.tensor(record, dtype=torch.int32, device="cpu")}


def read(state: Mapping[str, Tensor], number: int, prefix: str) -> Stored:
    """Return what is stored in format `number`, or raise a ValueError that says what is there instead."""
    key = prefix + STORED_FORMAT
    record = state[key].flatten().tolist() if key in state else []
    if record and record[0] > max(_READERS):
        raise ValueError(
            f"{key} says format {record[0]}, and this release reads up to {max(_READERS)}: "
            "install a newer one"
        )
    missing = [prefix + name for name in (*STORED_TENSORS, STORED_FORMAT) if prefix + name not in state]
    if missing:
        raise ValueError(
            f"the state dict lacks {', '.join(missing)}: check the prefix, or for another library's "
            "tensors use from_torchao, from_compressed_tensors or from_comfy_kitchen"
        )
    if len(record) != 3 or record[0] not in _READERS or not set(record[1:]) <= {0, 1}:
        raise ValueError(f"{key} is damaged: it holds {record}, not [format, hi_first, swizzled]")
    if record[0] != number:
        reader = _READERS[record[0]]
        raise ValueError(f"{key} says that this is a {reader}: read it with {reader}.from_state_dict")
    return Stored([state[prefix + name] for name in STORED_TENSORS], bool(record[1]), bool(record[2]))


def stored_prefix(parameter: str) -> str:
    """Return what precedes the stored names for one of a module's parameters."""
    return "" if parameter == "weight" else f"{parameter}_"


def read_extras(state: Mapping[str, Tensor], prefix: str, shape: Sequence[int]) -> list[Tensor | None]:
    """Return the tensors that `STORED_EXTRAS` names, for weights of this shape."""
    extras = [state.get(prefix + name) for name in STORED_EXTRAS]
    for name, extra, expected in zip(STORED_EXTRAS, extras, (shape[:-2], shape[-1:]), strict=True):
        if extra is not None and (extra.dtype, extra.shape) != (torch.float32, tuple(expected)):
            raise ValueError(
                f"{prefix}{name} must be float32 of shape {tuple(expected)}, not {extra.dtype} of "
                f"{tuple(extra.shape)}: never cast stored NVFP4 tensors"
            )
    return extras
