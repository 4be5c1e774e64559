"""Multiply two NVFP4 tensors on FP4 tensor cores, through torch's block-scaled matmul.

cuBLAS is asked only for float32 sums under the block scales. The global scales and the bias are applied
afterwards, because several releases of torch and cuBLAS get those wrong. docs/nvfp4.md lists them.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from .. import reference
from .._format import BLOCK
from .._tensor import QuantizedTensor
from . import launch, matmul

# These are the registry's names for the two kinds of FP4 tensor core.
_FEATURES = ("fp4-mma", "tcgen05")
# `multiply` cannot meet these faults of the registry. Any other fault of cuBLAS is a reason to refuse.
AVOIDED_FAULTS = ("nvfp4-partial-tiles", "nvfp4-tensor-scale")
# Weights are padded to a multiple of this many rows, which avoids nvfp4-partial-tiles. The scales need no
# more padding, since it divides the rows of a swizzle tile.
_WEIGHT_ROW_MULTIPLE = 64
# cuBLAS reads rows of codes that are whole 16-byte vectors.
K_MULTIPLE = 32
_ALTERNATIVE = "use linear(x, q), which takes the same weights"


@cache
def available(device: int) -> bool:
    """Tell whether this GPU has FP4 tensor cores."""
    from .._cudaarch import supports

    return any(supports(feature, device=device) for feature in _FEATURES)


def cublas_version() -> str:
    """Ask the cuBLAS that torch has loaded, which need not be the one that torch was built with."""
    cuda_major = str(torch.version.cuda).partition(".")[0]
    file = f"cublasLt64_{cuda_major}.dll" if sys.platform == "win32" else f"libcublasLt.so.{cuda_major}"
    number = ctypes.CDLL(file).cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def check_sizes(b: QuantizedTensor) -> None:
    if b.shape[1] % K_MULTIPLE:
        raise ValueError(
            f"scaled_mm needs K to be a multiple of {K_MULTIPLE}, not {b.shape[1]}: "
            "pad with zeros, or use linear"
        )


def scaled_mm(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if a.data.is_cpu:
        return reference.scaled_mm(a, b, bias, dtype)
    check_device(a.data.get_device())
    return multiply(a, b, bias, dtype)


def multiply(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _scaled(block_sums(a, b), a, b, bias, dtype)


def emulate(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute what `multiply` does, apart from the order of its sums, without FP4 tensor cores."""
    if a.data.is_cpu:
        return reference.scaled_mm(a, b, bias, dtype)
    from .._cudaarch import supports

    # A code times a block scale has at most six significant bits, so bf16 holds it exactly.
    has_bf16 = supports("bf16", device=a.data.get_device())
    exact_type, one = torch.bfloat16 if has_bf16 else torch.float32, a.global_scale.new_ones(())
    left, right = (launch.dequantize(replace(q, global_scale=one), exact_type) for q in (a, b))
    if padding := -len(right) % BLOCK:
        right = torch.nn.functional.pad(right, (0, 0, 0, padding))
    left = left.view(a.shape[:-1].numel(), a.shape[-1])
    with torch.autocast("cuda", enabled=False):
        sums = torch.mm(left, right.t(), out_dtype=torch.float32) if has_bf16 else left @ right.t()
    return _scaled(sums, a, b, bias, dtype)


def _scaled(
    sums: Tensor, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = launch.scale_sums(sums, b.shape[0], a.global_scale, b.global_scale, bias, dtype)
    return out.view(*a.shape[:-1], b.shape[0])


def block_sums(a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    """Return the product without its global scales, as a matrix that may have padding columns.

    It is float32 because these sums overflow fp16, and in bf16 the result would be rounded twice.
    """
    # A sum does not depend on the order of its terms, so the nibble orders need only agree.
    a, b = a.repack(hi_first=b.hi_first, layout="swizzled"), b.repack(layout="swizzled")
    rows, padding = a.shape[:-1].numel(), -b.shape[0] % _WEIGHT_ROW_MULTIPLE
    b_data = torch.nn.functional.pad(b.data, (0, 0, 0, padding)) if padding else b.data
    if not rows or not b_data.numel():
        return b_data.new_zeros((rows, len(b_data)), dtype=torch.float32)
    return torch.nn.functional.scaled_mm(
        launch.aligned(a.data).view(rows, -1).view(torch.float4_e2m1fn_x2),
        launch.aligned(b_data).view(torch.float4_e2m1fn_x2).t(),
        scale_a=launch.aligned(a.scales).view(-1),
        scale_recipe_a=ScalingType.BlockWise1x16,
        scale_b=launch.aligned(b.scales).view(-1),
        scale_recipe_b=ScalingType.BlockWise1x16,
        swizzle_a=SwizzleType.SWIZZLE_32_4_4,
        swizzle_b=SwizzleType.SWIZZLE_32_4_4,
        output_dtype=torch.float32,
    )


@cache
def check_device(device: int) -> None:
    """Raise unless `multiply` can be trusted on this GPU. Only a success is remembered."""
    from .._cudaarch import gpu, known_faults

    found = gpu(device)
    named = f"{found.name} (compute capability {found.capability})"
    if not available(device):
        raise RuntimeError(f"scaled_mm needs FP4 tensor cores, and {named} has none: {_ALTERNATIVE}")
    cublas = cublas_version()
    for name, description in known_faults("cublas", cublas, device).items():
        if name not in AVOIDED_FAULTS:
            raise RuntimeError(
                f"scaled_mm refuses cuBLAS {cublas} on {named}, where {description} (fault {name}): "
                f"install the newest cuBLAS, which pip calls nvidia-cublas, or {_ALTERNATIVE}"
            )
    with _outside_capture(device) as place:
        agrees = _agrees_with_linear(place)
    if not agrees:
        raise RuntimeError(
            f"scaled_mm gets a test product wrong on {named}, with torch {torch.__version__} and "
            f"cuBLAS {cublas}: try other releases of those, or {_ALTERNATIVE}"
        )


@contextmanager
def _outside_capture(device: int) -> Iterator[torch.device]:
    """Make work run at once and be waited for, even while this thread or another captures a CUDA graph."""
    with torch.cuda.device(device), launch.relaxed_capture_mode():
        stream = torch.cuda.current_stream()
        # torch hands out streams from a pool, so a new one may be part of the capture too.
        while _is_capturing(stream):
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with torch.cuda.stream(stream):
            yield torch.device("cuda", device)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def _agrees_with_linear(device: torch.device) -> bool:
    """Compare a product whose sizes leave partial tiles, and whose weights need more than one tile."""
    random = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")
        for shape in ((24, 160), (144, 160), (144,))
    )
    # With a power of two as its global scale, fp16 holds the values of `a` exactly.
    a = reference.quantize(x, x.new_tensor(2.0**-9))
    b = reference.quantize(weight, reference.global_scale(weight)).to(device)
    bias = bias.half().to(device)
    expected = matmul.linear(reference.dequantize(a, torch.float16).to(device), b, bias).cpu().float()
    actual = multiply(a.to(device), b, bias, torch.float16).cpu().float()
    # The two add their terms in different orders, so they may round to neighbouring values.
    return bool((actual - expected).abs().max() <= 2 * torch.finfo(torch.float16).eps * expected.abs().max())
