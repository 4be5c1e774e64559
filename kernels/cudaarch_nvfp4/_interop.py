"""Convert to and from other libraries' NVFP4 tensors. Each pair of functions knows one library's conventions.

Codes and block scales are carried over bit for bit, and shared where they need no rearranging. Scales that
are read are checked.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._checks import as_quantized
from ._format import BLOCK, TILE_COLS, TILE_ROWS, Layout, scales_shape
from ._scales import checked
from ._tensor import QuantizedTensor

COMPRESSED_TENSORS_KEYS = ("weight_packed", "weight_scale", "weight_global_scale")
COMPRESSED_INPUT_SCALE = "input_global_scale"
_COMFY_LAYOUT = "TensorCoreNVFP4Layout"


def _scalar(scale: Tensor, key: str, like: Tensor) -> Tensor:
    if scale.numel() != 1:
        raise ValueError(
            f"{key} holds {scale.numel()} global scales, and a QuantizedTensor has one: "
            "convert each part alone"
        )
    return scale.detach().to(like.device, torch.float32).reshape(())


def from_parts(
    data: Tensor, scales: Tensor, scale: Tensor, *, keys: tuple[str, str], hi_first: bool, layout: Layout
) -> QuantizedTensor:
    """`keys` are the library's names for the block scales and the global scale."""
    data, scales = data.detach().contiguous(), scales.detach().contiguous()
    if data.dtype == torch.float4_e2m1fn_x2:
        data = data.view(torch.uint8)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e4m3fn)
    shape = scales_shape((*data.shape[:-1], data.shape[-1] * 2), layout)
    if layout == "swizzled" and scales.numel() == shape[0] * shape[1]:
        # Every library gives the same swizzled bytes a different shape.
        scales = scales.view(shape)
    q = QuantizedTensor(data, scales, _scalar(scale, keys[1], data), hi_first=hi_first, layout=layout)
    return checked(q, *keys, is_foreign=True)


def _look_up(state: Mapping[str, Tensor], prefix: str, names: tuple[str, ...], library: str) -> list[Tensor]:
    missing = [prefix + name for name in names if prefix + name not in state]
    if missing:
        raise ValueError(f"not NVFP4 from {library}: {', '.join(missing)} missing; check the prefix")
    return [state[prefix + name] for name in names]


def _matrix(q: QuantizedTensor, library: str) -> QuantizedTensor:
    q = as_quantized("q", q)
    if len(q.shape) != 2:
        raise ValueError(f"{library} takes a matrix, not shape {tuple(q.shape)}: quantize x.flatten(0, -2)")
    return q.detach()


def from_torchao(tensor: Any) -> QuantizedTensor:
    """Read torchao's `NVFP4Tensor`."""
    if type(tensor).__name__ != "NVFP4Tensor" or tensor.block_size != BLOCK:
        raise TypeError(f"expected torchao's NVFP4Tensor with blocks of 16, not {type(tensor).__name__}")
    data = tensor.qdata
    if data.stride(-2) < data.stride(-1):
        raise ValueError("this NVFP4Tensor is transposed, so its blocks run down columns: pass tensor.t()")
    scale = (
        data.new_ones((), dtype=torch.float32) if tensor.per_tensor_scale is None else tensor.per_tensor_scale
    )
    layout: Layout = "swizzled" if tensor.is_swizzled_scales else "linear"
    keys = ("tensor.scale", "tensor.per_tensor_scale")
    return from_parts(data, tensor.scale, scale, keys=keys, hi_first=False, layout=layout)


def to_torchao(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Return torchao's `NVFP4Tensor`, which will present its values as `dtype`."""
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor  # type: ignore[import-untyped, import-not-found, unused-ignore]

    q = as_quantized("q", q)
    if len(q.shape) < 2:
        raise ValueError(
            f"torchao needs two dimensions or more, not shape {tuple(q.shape)}: quantize x[None]"
        )
    # torchao takes swizzled scales for a batch only if each matrix fills its tiles, so those go linear.
    swizzled = q.layout == "swizzled" and len(q.shape) == 2
    q = q.detach().repack(hi_first=False, layout="swizzled" if swizzled else "linear")
    scales = q.scales
    if swizzled:
        # torchao views each tile of 128 x 4 scales as 32 x 16.
        scales = scales.view(scales.shape[0] // TILE_ROWS * 32, scales.shape[1] // TILE_COLS * 16)
    return NVFP4Tensor(q.data, scales, BLOCK, dtype, q.global_scale, is_swizzled_scales=swizzled)


def from_compressed_tensors(state: Mapping[str, Tensor], prefix: str = "") -> QuantizedTensor:
    """Read one layer of an `nvfp4-pack-quantized` checkpoint, whose global scale is the inverse of ours."""
    data, scales, inverse = _look_up(state, prefix, COMPRESSED_TENSORS_KEYS, "compressed-tensors")
    _, scales_key, inverse_key = (prefix + name for name in COMPRESSED_TENSORS_KEYS)
    keys = (scales_key, f"1 / {inverse_key}")
    return from_parts(data, scales, inverse.float().reciprocal(), keys=keys, hi_first=False, layout="linear")


def to_compressed_tensors(q: QuantizedTensor, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors of one layer of an `nvfp4-pack-quantized` checkpoint."""
    q = _matrix(q, "compressed-tensors").repack(hi_first=False, layout="linear")
    parts = (q.data, q.scales, q.global_scale.reciprocal().view(1))
    return {prefix + name: part for name, part in zip(COMPRESSED_TENSORS_KEYS, parts, strict=True)}


def from_comfy_kitchen(tensor: Any) -> QuantizedTensor:
    """Read comfy-kitchen's `QuantizedTensor`. The rows that it adds as padding are dropped."""
    if getattr(getattr(tensor, "layout_cls", None), "__name__", None) != _COMFY_LAYOUT:
        raise TypeError(
            f"expected comfy-kitchen's QuantizedTensor in {_COMFY_LAYOUT}, not {type(tensor).__name__}; for "
            'bare tensors use QuantizedTensor(data, scales, global_scale, hi_first=True, layout="swizzled")'
        )
    if tensor.params.transposed:
        raise ValueError("this tensor is transposed, so its blocks run down columns: pass tensor.t()")
    rows, cols = tensor.params.orig_shape
    if cols % BLOCK:
        raise ValueError(f"its {cols} columns are not a multiple of {BLOCK}: pad them before quantizing")
    data, scale, scales = tensor.layout_cls.get_plain_tensors(tensor)
    keys = ("tensor.params.block_scale", "tensor.params.scale")
    return from_parts(data[:rows], scales, scale, keys=keys, hi_first=True, layout="swizzled")


def to_comfy_kitchen(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Return comfy-kitchen's `QuantizedTensor`, which will present its values as `dtype`."""
    from comfy_kitchen import tensor as comfy  # type: ignore[import-untyped, import-not-found, unused-ignore]

    q = _matrix(q, "comfy-kitchen").repack(hi_first=True, layout="swizzled")
    layout, shape = comfy.TensorCoreNVFP4Layout, tuple(q.shape)
    padding = layout.get_padded_shape(shape)[0] - shape[0]
    data = torch.nn.functional.pad(q.data, (0, 0, 0, padding)) if padding else q.data
    params = layout.Params(scale=q.global_scale, orig_dtype=dtype, orig_shape=shape, block_scale=q.scales)
    return comfy.QuantizedTensor(data, _COMFY_LAYOUT, params)
