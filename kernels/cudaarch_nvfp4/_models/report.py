"""What a conversion did."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from torch import Tensor, nn

from .._layers.module import PackedModule

Value = TypeVar("Value")

# A tensor is large if it has this many bytes, or this share of the converted model.
_LARGE_BYTES, _LARGE_SHARE = 1 << 20, 0.01


@dataclass
class ConversionReport:
    """What `quantize_model` did. Sizes are those of all the model's parameters and buffers."""

    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The linear layers and experts that were left as they were, each with the reason."""
    bytes_before: int = 0
    bytes_after: int = 0
    bytes_converted: int = 0
    """The part of `bytes_before` that is now NVFP4."""
    large_tensors_left: dict[str, int] = field(default_factory=dict)
    """The size of every large tensor that is not NVFP4, in whatever kind of module."""

    @property
    def share_converted(self) -> float:
        return self.bytes_converted / max(self.bytes_before, 1)

    def __str__(self) -> str:
        lines = [
            f"{len(self.converted)} layers converted to NVFP4, {len(self.skipped)} left; "
            f"{self.share_converted:.1%} of the bytes converted; "
            f"{_size(self.bytes_before)} -> {_size(self.bytes_after)}"
        ]
        lines += [f"  {name}: {reason}" for name, reason, _ in _merged(self.skipped)]
        if self.large_tensors_left:
            lines.append("large tensors left:")
            lines += [
                f"  {name}: {_size(size * count)}" for name, size, count in _merged(self.large_tensors_left)
            ]
        return "\n".join(lines)


def _size(nbytes: int) -> str:
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:.1f} GB"
    return f"{nbytes / 1e6:.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"


def _merged(values: Mapping[str, Value]) -> Iterator[tuple[str, Value, int]]:
    """Give one line to names that differ only in their numbers, if they are many and have equal values."""
    groups: dict[tuple[str, Value], list[str]] = defaultdict(list)
    for name, value in values.items():
        groups[re.sub(r"\b\d+\b", "*", name), value].append(name)
    for (pattern, value), names in groups.items():
        if len(names) > 3:
            yield f"{pattern} ({len(names)} of them)", value, len(names)
        else:
            yield from ((name, value, 1) for name in names)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def model_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for _, tensor in _tensors(model))


def large_dense_tensors(model: nn.Module) -> dict[str, int]:
    least = min(_LARGE_BYTES, _LARGE_SHARE * model_bytes(model))
    packed = {
        id(each)
        for module in model.modules()
        if isinstance(module, PackedModule)
        for each in module.packed_buffers().values()
    }
    return {
        name: each.nbytes for name, each in _tensors(model) if each.nbytes >= least and id(each) not in packed
    }
