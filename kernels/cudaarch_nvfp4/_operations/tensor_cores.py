"""Multiply two NVFP4 tensors through torch's block-scaled matmul."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from .. import reference
from .._tensor import QuantizedTensor

# These are the registry's names for the two kinds of FP4 tensor core.
_FEATURES = ("fp4-mma", "tcgen05")


@cache
def available(device: int) -> bool:
    """Tell whether this GPU has FP4 tensor cores."""
    from .._cudaarch import supports

    return any(supports(feature, device=device) for feature in _FEATURES)


def check_sizes(b: QuantizedTensor) -> None:
    rows, cols = b.shape
    if rows % 16 or cols % 32:
        raise ValueError(
            f"scaled_mm needs N to be a multiple of 16 and K of 32, not {rows} and {cols}: "
            "pad with zeros, or use linear"
        )


def call_torch(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Hand the operands to torch in the form that cuBLAS reads."""
    # A sum does not depend on the order of its terms, so the nibble orders need only agree.
    a, b = a.repack(hi_first=b.hi_first, layout="swizzled"), b.repack(layout="swizzled")
    *leading, packed = a.data.shape
    recipe = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    swizzle = [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE]
    # torch fuses a bias only into 16-bit results, so a float32 one is added afterwards.
    late_bias = bias if dtype == torch.float32 else None
    out = torch.nn.functional.scaled_mm(
        a.data.view(a.shape[:-1].numel(), packed).view(torch.float4_e2m1fn_x2),
        b.data.view(torch.float4_e2m1fn_x2).t(),
        scale_a=[a.scales.view(-1), a.global_scale.view(1)],
        scale_recipe_a=recipe,
        scale_b=[b.scales.view(-1), b.global_scale.view(1)],
        scale_recipe_b=recipe,
        swizzle_a=swizzle,
        swizzle_b=swizzle,
        bias=None if bias is None or late_bias is not None else bias.contiguous(),
        output_dtype=dtype,
    ).view(*leading, b.shape[0])
    return out if late_bias is None else out.add_(late_bias)


def scaled_mm(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if a.data.is_cpu:
        wide_bias = None if bias is None else bias.float()
        return reference.linear(reference.dequantize(a, torch.float32), b, wide_bias).to(dtype)
    device = a.data.get_device()
    if not available(device):
        from .._cudaarch import gpu

        found = gpu(device)
        raise RuntimeError(
            f"scaled_mm needs FP4 tensor cores, and {found.name} (compute capability {found.capability}) "
            "has none: use linear(x, q), which takes the same weights"
        )
    return call_torch(a, b, bias, dtype)
