"""A stack of quantized matrices, such as the experts of one layer."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _stored
from ._format import BLOCK, scales_shape
from ._scales import checked
from ._tensor import QuantizedParts, QuantizedTensor, assemble


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedExperts(QuantizedParts):
    """NVFP4 matrices of one shape, each with its own global scale. They are low nibble first and swizzled.

    `data` is `[experts, N, K / 2]`, and `global_scale` is `[experts]`. `scales` holds each expert's swizzled
    scales with their padding.
    """

    def __post_init__(self) -> None:
        self._check_parts()
        packed = tuple(self.data.shape)
        if len(packed) != 3 or not packed[0] or packed[2] % (BLOCK // 2):
            raise ValueError(
                f"data must be [experts, N, K / 2], with at least one expert and K a multiple of {BLOCK}, "
                f"not {packed}"
            )
        expected = (packed[0], *scales_shape((packed[1], packed[2] * 2), "swizzled")), (packed[0],)
        found = tuple(self.scales.shape), tuple(self.global_scale.shape)
        if found != expected:
            raise ValueError(
                f"the scales and global scales of {tuple(self.shape)} experts have shapes {expected[0]} and "
                f"{expected[1]}, not {found[0]} and {found[1]}: QuantizedExperts.stack arranges them"
            )

    @classmethod
    def stack(cls, experts: Iterable[QuantizedTensor]) -> QuantizedExperts:
        """Copy matrices into a stack, whatever their nibble order and layout. Nothing is requantized."""
        given = list(experts)
        for index, each in enumerate(given):
            if not isinstance(each, QuantizedTensor):
                raise TypeError(
                    f"expert {index} must be a QuantizedTensor, not {type(each).__name__}: "
                    "for unquantized weights use quantize_experts"
                )
            if len(each.shape) != 2 or (each.shape, each.device) != (given[0].shape, given[0].device):
                raise ValueError(
                    f"experts must be matrices of one shape on one device, but expert {index} is "
                    f"{tuple(each.shape)} on {each.device}, and expert 0 is {tuple(given[0].shape)} on "
                    f"{given[0].device}"
                )
        if not given:
            raise ValueError("a stack needs at least one expert")
        parts = [each.detach().repack(hi_first=False, layout="swizzled") for each in given]
        return cls(
            torch.stack([each.data for each in parts]),
            torch.stack([each.scales.view(torch.uint8) for each in parts]).view(torch.float8_e4m3fn),
            torch.stack([each.global_scale for each in parts]),
        )

    def __len__(self) -> int:
        return self.data.shape[0]

    def __getitem__(self, index: int) -> QuantizedTensor:
        """Return one expert, which shares the stack's memory."""
        index = operator.index(index)
        return assemble(self.data[index], self.scales[index], self.global_scale[index], False, "swizzled")

    def __iter__(self) -> Iterator[QuantizedTensor]:
        return (self[index] for index in range(len(self)))

    def to(self, device: torch.device | str | int) -> QuantizedExperts:
        """Return the same experts on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"QuantizedExperts have no dtype to change: use dequantize(experts[i], {device})")
        return QuantizedExperts(*(part.to(device) for part in (self.data, self.scales, self.global_scale)))

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Return plain tensors for safetensors or `torch.save`. One of them records the format."""
        stored = _stored.Stored((self.data, self.scales, self.global_scale), hi_first=False, swizzled=True)
        return _stored.write(stored, _stored.EXPERTS_FORMAT, prefix)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> QuantizedExperts:
        """Read what `state_dict` wrote, and check each expert's scales."""
        stored = _stored.read(state, _stored.EXPERTS_FORMAT, prefix)
        if stored.hi_first or not stored.swizzled:
            raise ValueError(f"{prefix}{_stored.STORED_FORMAT} is damaged: experts are stored as [2, 0, 1]")
        experts = cls(*stored.parts)
        _, scales_key, global_key = (prefix + name for name in _stored.STORED_TENSORS)
        found = list(experts)
        usable = [
            checked(each, f"{scales_key}[{index}]", f"{global_key}[{index}]", is_foreign=False)
            for index, each in enumerate(found)
        ]
        return experts if all(map(operator.is_, found, usable)) else cls.stack(usable)

    def __repr__(self) -> str:
        return f"QuantizedExperts(shape={tuple(self.shape)}, device='{self.device}')"


def assemble_experts(data: Tensor, scales: Tensor, global_scale: Tensor) -> QuantizedExperts:
    """Make a stack from parts that are known to fit, as `assemble` makes a tensor."""
    experts = object.__new__(QuantizedExperts)
    experts.__dict__.update(data=data, scales=scales, global_scale=global_scale)
    return experts
