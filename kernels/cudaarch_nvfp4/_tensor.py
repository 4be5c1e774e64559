"""A quantized tensor, together with everything that is needed to decode it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from . import _stored
from ._format import BLOCK, Layout, scales_shape
from ._format.layouts import swap_nibbles, swizzle, unswizzle
from ._scales import checked


def check_format(hi_first: object, layout: object) -> None:
    if layout != "swizzled" and layout != "linear":
        raise ValueError(f'layout must be "swizzled" or "linear", not {layout!r}')
    if not isinstance(hi_first, bool):
        raise TypeError(f"hi_first must be True or False, not {hi_first!r}")


def _check_part(name: str, part: object, dtype: torch.dtype) -> None:
    if not isinstance(part, Tensor):
        raise TypeError(f"{name} must be a {dtype} tensor, not {type(part).__name__}")
    if part.dtype != dtype:
        raise TypeError(
            f"{name} must be {dtype}, not {part.dtype}: reinterpret raw bits with .view({dtype}), "
            "and never cast stored NVFP4 tensors"
        )
    if not part.is_contiguous():
        raise ValueError(f"{name} must be contiguous: pass {name}.contiguous()")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedParts:
    """The three tensors that hold NVFP4 values. Each subclass says what their shapes are, and checks them."""

    data: Tensor
    """uint8: two E2M1 codes in each byte."""
    scales: Tensor
    """float8_e4m3fn, one for 16 values."""
    global_scale: Tensor
    """float32. It multiplies every value of its matrix."""

    def _check_parts(self) -> None:
        data, scales, global_scale = self.data, self.scales, self.global_scale
        _check_part("data", data, torch.uint8)
        _check_part("scales", scales, torch.float8_e4m3fn)
        _check_part("global_scale", global_scale, torch.float32)
        if not data.device == scales.device == global_scale.device:
            raise ValueError(
                f"data, scales and global_scale are on {data.device}, {scales.device} and "
                f"{global_scale.device}: move them to one device"
            )

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        *leading, packed = self.data.shape
        return torch.Size((*leading, packed * 2))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.global_scale.nbytes


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor(QuantizedParts):
    """NVFP4 values. The nibble order and layout have no defaults, since a wrong guess decodes to noise.

    `data` is `[..., K / 2]`, and `global_scale` is a scalar. `scales` is `[..., K / 16]`, or 2-D and padded
    if swizzled.
    """

    _: KW_ONLY
    hi_first: bool
    """Whether even elements are in the high nibble."""
    layout: Layout

    def __post_init__(self) -> None:
        data, scales, global_scale = self.data, self.scales, self.global_scale
        check_format(self.hi_first, self.layout)
        self._check_parts()
        packed = tuple(data.shape)
        if not packed or packed[-1] % (BLOCK // 2):
            raise ValueError(f"data needs a last dimension that is a multiple of 8, not {packed}")
        expected = scales_shape((*packed[:-1], packed[-1] * 2), self.layout)
        if scales.shape != expected:
            raise ValueError(
                f"{self.layout} scales of a {tuple(self.shape)} tensor have shape {expected}, "
                f"not {tuple(scales.shape)}: check the layout"
            )
        if global_scale.ndim:
            raise ValueError(f"global_scale must have shape (), not {tuple(global_scale.shape)}")

    @property
    def requires_grad(self) -> bool:
        """Whether this came from a tensor that expects a gradient, which backward will refuse."""
        return self.global_scale.requires_grad

    def detach(self) -> QuantizedTensor:
        """Return the same values, detached from the autograd graph."""
        return replace(self, global_scale=self.global_scale.detach())

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        """Return the same values on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a QuantizedTensor has no dtype to change: use dequantize(q, {device})")
        data, scales, global_scale = (part.to(device) for part in (self.data, self.scales, self.global_scale))
        return replace(self, data=data, scales=scales, global_scale=global_scale)

    def repack(self, *, hi_first: bool | None = None, layout: Layout | None = None) -> QuantizedTensor:
        """Return the same values in another nibble order or scale layout. Nothing is requantized."""
        hi_first = self.hi_first if hi_first is None else hi_first
        layout = self.layout if layout is None else layout
        check_format(hi_first, layout)
        data = self.data if hi_first == self.hi_first else swap_nibbles(self.data)
        scales = self.scales
        if layout != self.layout:
            scales = swizzle(scales) if layout == "swizzled" else unswizzle(scales, self.shape)
        return QuantizedTensor(data, scales, self.global_scale, hi_first=hi_first, layout=layout)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Return plain tensors for safetensors or `torch.save`. One of them records the format."""
        parts = self.data, self.scales, self.global_scale
        stored = _stored.Stored(parts, self.hi_first, self.layout == "swizzled")
        return _stored.write(stored, _stored.TENSOR_FORMAT, prefix)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> QuantizedTensor:
        """Read what `state_dict` wrote, in this release or an earlier one, and check its scales."""
        parts, hi_first, swizzled = _stored.read(state, _stored.TENSOR_FORMAT, prefix)
        q = cls(*parts, hi_first=hi_first, layout="swizzled" if swizzled else "linear")
        _, scales_key, global_key = (prefix + name for name in _stored.STORED_TENSORS)
        return checked(q, scales_key, global_key, is_foreign=False)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, device='{self.device}', "
            f"hi_first={self.hi_first}, layout={self.layout!r})"
        )


def assemble(data: Tensor, scales: Tensor, scale: Tensor, hi_first: bool, layout: Layout) -> QuantizedTensor:
    """Make a `QuantizedTensor` from parts that are known to fit. The checks cost as much as a launch."""
    q = object.__new__(QuantizedTensor)
    members = q.__dict__
    members["data"] = data
    members["scales"] = scales
    members["global_scale"] = scale
    members["hi_first"] = hi_first
    members["layout"] = layout
    return q
