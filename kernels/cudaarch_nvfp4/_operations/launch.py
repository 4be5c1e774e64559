"""Allocate each operation's result and launch its kernel, on the tensor's device and its current stream.

Every eager call runs this code, so it is written for speed. Whatever follows from shapes and types alone is
worked out once and cached.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, float32

from .. import _checks, _torch_private
from .._format import Layout, data_shape, scales_shape
from .._format.matrix import Matrix
from .._tensor import QuantizedTensor, assemble
from .._torch_private import Sizes
from .launch_plans import BFLOAT16, FLOAT16, FLOAT32, LaunchPlans, ScaleSource

VALUE_TYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
# This is CU_STREAM_CAPTURE_MODE_RELAXED.
_RELAXED_CAPTURE = 2
PLANS_KEPT = 4096

# These are the sizes, strides and type of a tensor to allocate.
TensorSpec = tuple[Sizes, Sizes, torch.dtype]
Launch = Callable[..., None]
Quantizer = Callable[[Tensor, Any], QuantizedTensor]

plans_for = cache(LaunchPlans)


def contiguous_spec(sizes: Sizes, dtype: torch.dtype) -> TensorSpec:
    strides = tuple(math.prod(max(size, 1) for size in sizes[after + 1 :]) for after in range(len(sizes)))
    return sizes, strides, dtype


def matrix_of(shape: Sizes, hi_first: bool, layout: Layout) -> Matrix:
    return Matrix(math.prod(shape[:-1]), shape[-1], hi_first, layout == "swizzled")


@cache
def allocator(device: int) -> Callable[[Sizes, Sizes, torch.dtype], Tensor]:
    """The fast allocator uses the current GPU, which needs no check if there is no other."""
    on_current_gpu, current_gpu = _torch_private.empty_strided_cuda, _torch_private.current_device_index

    def empty(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor:
        if current_gpu() == device:
            return on_current_gpu(sizes, strides, dtype)
        return torch.empty_strided(sizes, strides, dtype=dtype, device=torch.device("cuda", device))

    return empty if torch.cuda.device_count() > 1 else on_current_gpu


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread allocate and wait for streams, which CUDA forbids while a graph is being captured."""
    from .._cudaarch import call_driver

    mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
    call_driver("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        call_driver("cuThreadExchangeStreamCaptureMode", mode)


def converts_in_hardware() -> bool:
    """Ask the kernel that the driver loaded for the current GPU whether it has the FP4 instructions."""
    answer = torch.empty((), dtype=torch.int32, device="cuda")
    device = answer.get_device()
    plans_for(device).report_conversion()(_torch_private.current_raw_stream(device), answer)
    return bool(answer)


@lru_cache(PLANS_KEPT)
def _plan_global_scale(device: int, count: int, dtype: torch.dtype) -> Launch:
    return plans_for(device).global_scale(VALUE_TYPES[dtype], count)


def global_scale(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        # The order of the values does not matter here, so a permuted tensor needs no copy.
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous()
    device = x.get_device()
    launch = _plan_global_scale(device, x.numel(), x.dtype)
    scale = allocator(device)((), (), float32)
    launch(_torch_private.current_raw_stream(device), x.data_ptr(), scale.data_ptr())
    return scale


def _is_transposed(x: Tensor) -> bool:
    return x.ndim == 2 and x.t().is_contiguous()


@lru_cache(PLANS_KEPT)
def quantizer(
    device: int,
    shape: Sizes,
    dtype: torch.dtype,
    is_contiguous: bool,
    hi_first: bool,
    layout: Layout,
    scale_type: type,
    is_transposed: bool = False,
) -> Quantizer:
    """Return `quantize(x, scale)` for such a tensor. The scale is None, a float or a tensor on that GPU."""
    _checks.check_blocks(shape)

    def quantize_view(x: Tensor, scale: Any) -> QuantizedTensor:
        is_transposed = _is_transposed(x)
        quantize = quantizer(device, shape, dtype, True, hi_first, layout, scale_type, is_transposed)
        return quantize(x if is_transposed else x.contiguous(), scale)

    if not is_contiguous:
        return quantize_view
    reads_scale, takes_scale = issubclass(scale_type, Tensor), scale_type is float
    source: ScaleSource = "read" if reads_scale else "given" if takes_scale else "find"
    launch = plans_for(device).quantize(
        VALUE_TYPES[dtype], matrix_of(shape, hi_first, layout), is_transposed, source
    )
    data_sizes, data_strides, data_type = contiguous_spec(data_shape(shape), torch.uint8)
    scales_sizes, scales_strides, scales_type = contiguous_spec(
        scales_shape(shape, layout), torch.float8_e4m3fn
    )
    empty, current_stream = allocator(device), _torch_private.current_raw_stream

    def quantize(x: Tensor, scale: Any) -> QuantizedTensor:
        data = empty(data_sizes, data_strides, data_type)
        scales = empty(scales_sizes, scales_strides, scales_type)
        g = scale if reads_scale else empty((), (), float32)
        stream = current_stream(device)
        if takes_scale:
            launch(stream, x.data_ptr(), data.data_ptr(), scales.data_ptr(), g.data_ptr(), scale)
        else:
            launch(stream, x.data_ptr(), data.data_ptr(), scales.data_ptr(), g.data_ptr())
        return assemble(data, scales, g, hi_first, layout)

    return quantize


def quantize(x: Tensor, scale: Tensor, hi_first: bool, layout: Layout) -> QuantizedTensor:
    return quantizer(x.get_device(), x.shape, x.dtype, x.is_contiguous(), hi_first, layout, Tensor)(x, scale)


@lru_cache(PLANS_KEPT)
def _plan_search(
    device: int, shape: Sizes, dtype: torch.dtype, is_transposed: bool
) -> tuple[Launch, TensorSpec, TensorSpec]:
    matrix = matrix_of(shape, False, "swizzled")
    return (
        plans_for(device).quantize_by_search(VALUE_TYPES[dtype], matrix, is_transposed),
        contiguous_spec(data_shape(shape), torch.uint8),
        contiguous_spec(scales_shape(shape, "swizzled"), torch.float8_e4m3fn),
    )


def quantize_by_search(x: Tensor, scale: Tensor, importance: Tensor | None) -> QuantizedTensor:
    """`importance` is contiguous float32."""
    is_transposed = not x.is_contiguous() and _is_transposed(x)
    x, device = x if is_transposed else x.contiguous(), x.get_device()
    launch, data_spec, scales_spec = _plan_search(device, x.shape, x.dtype, is_transposed)
    data, scales = allocator(device)(*data_spec), allocator(device)(*scales_spec)
    launch(
        _torch_private.current_raw_stream(device),
        x.data_ptr(),
        data.data_ptr(),
        scales.data_ptr(),
        scale.data_ptr(),
        0 if importance is None else importance.data_ptr(),
    )
    return assemble(data, scales, scale, False, "swizzled")


@lru_cache(PLANS_KEPT)
def _plan_dequantize(
    device: int, packed: Sizes, hi_first: bool, layout: Layout, dtype: torch.dtype
) -> tuple[Launch, TensorSpec]:
    shape = (*packed[:-1], packed[-1] * 2)
    launch = plans_for(device).dequantize(VALUE_TYPES[dtype], matrix_of(shape, hi_first, layout))
    return launch, contiguous_spec(shape, dtype)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    data = aligned(q.data)
    device = data.get_device()
    launch, spec = _plan_dequantize(device, data.shape, q.hi_first, q.layout, dtype)
    out, stream = allocator(device)(*spec), _torch_private.current_raw_stream(device)
    launch(stream, out.data_ptr(), data.data_ptr(), q.scales.data_ptr(), q.global_scale.data_ptr())
    return out


@lru_cache(PLANS_KEPT)
def _plan_scale_sums(device: int, padded: Sizes, cols: int, dtype: torch.dtype) -> tuple[Launch, TensorSpec]:
    launch = plans_for(device).scale_sums(VALUE_TYPES[dtype], Matrix(padded[0], padded[1]), cols)
    return launch, contiguous_spec((padded[0], cols), dtype)


def scale_sums(
    sums: Tensor, cols: int, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`sums` is a matrix whose width is a multiple of 16, and `cols` of its columns are kept."""
    device = sums.get_device()
    launch, spec = _plan_scale_sums(device, sums.shape, cols, dtype)
    sums, bias = aligned(sums.contiguous()), None if bias is None else aligned(bias.contiguous())
    out = allocator(device)(*spec)
    launch(
        _torch_private.current_raw_stream(device),
        out.data_ptr(),
        sums.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        scale_a.data_ptr(),
        scale_b.data_ptr(),
    )
    return out
