"""The kernels, called through ctypes on the tensor's device and its current stream.

Arguments have been checked. This is the path of every eager call, so each line costs time.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from ._layout import Layout, data_shape, scales_shape
from ._tensor import QuantizedTensor, assemble

# The constants of csrc/nvfp4.h.
_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_FORMATS = {(False, "linear"): 0, (True, "linear"): 1, (False, "swizzled"): 2, (True, "swizzled"): 3}
_TRANSPOSED_INPUT = 4
_READ_SCALE, _FIND_SCALE = -1.0, -2.0

Sizes = tuple[int, ...]
Form = tuple[Sizes, Sizes, torch.dtype]  # the allocator's arguments
Allocator = Callable[[Sizes, Sizes, torch.dtype], Tensor]
First = TypeVar("First", Tensor, QuantizedTensor)
Rest = ParamSpec("Rest")
Result = TypeVar("Result")


class _Device:
    """The C functions and an allocator, for one GPU that the loader has code for. It must be current."""

    def __init__(self, index: int) -> None:
        from ._cudaarch import load

        self._index = index
        self._library = load("_kernels", device=index)
        self._library.nvfp4_error_string.restype = ctypes.c_char_p
        # Code from torch's own compiler allocates with this, which takes under half the time of torch.empty.
        self.empty: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        self.global_scale = self._launcher("global_scale", "4q")
        self.quantize = self._launcher("quantize", "qd7q")
        self.dequantize = self._launcher("dequantize", "8q")
        self.linear = self._launcher("linear", "11q")
        self.converts_in_hardware = self._launcher("converts_in_hardware", "q")
        answer = ctypes.c_int()
        if error := self._library.nvfp4_has_linear(ctypes.byref(answer)):
            raise self._failure("loading", error)
        self.has_linear = bool(answer.value)

    def _failure(self, action: str, error: int) -> RuntimeError:
        reason = self._library.nvfp4_error_string(error).decode()
        return RuntimeError(f"NVFP4 {action} failed on cuda:{self._index}: {reason} (CUDA error {error})")

    def _launcher(self, name: str, parameters: str) -> Callable[..., None]:
        """`parameters` is the `struct` format of all that comes before the stream; see csrc/packed.cpp."""
        function, pack = self._library[f"nvfp4_{name}_packed"], struct.Struct(f"{parameters}Q").pack
        # torch.cuda.current_stream builds an object, which costs more than the launch.
        index, current_stream = self._index, torch._C._cuda_getCurrentRawStream

        def launch(*arguments: float) -> None:
            if error := function(pack(*arguments, current_stream(index))):
                raise self._failure(name, error)

        return launch


_device = cache(_Device)


def _on_its_device(
    operation: Callable[Concatenate[_Device, First, Rest], Result],
) -> Callable[Concatenate[First, Rest], Result]:
    """Run `operation` with the device of its first argument current."""

    def run(first: First, /, *rest: Rest.args, **named: Rest.kwargs) -> Result:
        index = first.device.index
        if index == torch._C._cuda_getDevice():
            return operation(_device(index), first, *rest, **named)
        with torch.cuda.device(index):
            return operation(_device(index), first, *rest, **named)

    return run


def _dense(sizes: Sizes, dtype: torch.dtype) -> Form:
    strides = tuple(math.prod(max(size, 1) for size in sizes[after + 1 :]) for after in range(len(sizes)))
    return sizes, strides, dtype


@lru_cache(maxsize=1024)
def _quantized(shape: Sizes, layout: Layout) -> tuple[int, Form, Form]:
    """The rows of a tensor of this shape, and the forms of its codes and its scales."""
    scales = _dense(scales_shape(shape, layout), torch.float8_e4m3fn)
    return math.prod(shape[:-1]), _dense(data_shape(shape), torch.uint8), scales


@lru_cache(maxsize=1024)
def _resized(shape: Sizes, width: int, dtype: torch.dtype) -> tuple[int, Form]:
    """The rows of a tensor of this shape, and its form with another last dimension."""
    return math.prod(shape[:-1]), _dense((*shape[:-1], width), dtype)


def _few_rows(batch: int, cols: int) -> bool:
    """Whether decoding weights in the product beats decoding them once for cuBLAS, as measured."""
    return batch <= 32 or (batch <= 128 and batch * 8 <= cols)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def converts_in_hardware() -> bool:
    """Whether the code that really runs on the current GPU has the FP4 instructions, by its own word."""
    answer = torch.empty((), dtype=torch.int32, device="cuda")
    _device(answer.get_device()).converts_in_hardware(answer.data_ptr())
    return bool(answer)


@_on_its_device
def global_scale(device: _Device, x: Tensor) -> Tensor:
    if not x.is_contiguous():  # order does not matter here, so a permuted tensor needs no copy
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous()
    scale = device.empty((), (), torch.float32)
    device.global_scale(x.data_ptr(), _DTYPES[x.dtype], x.numel(), scale.data_ptr())
    return scale


@_on_its_device
def quantize(
    device: _Device, x: Tensor, scale: Tensor | float | None, hi_first: bool, layout: Layout
) -> QuantizedTensor:
    shape, format_bits = x.shape, _FORMATS[hi_first, layout]
    if not x.is_contiguous():
        if len(shape) == 2 and x.t().is_contiguous():
            format_bits |= _TRANSPOSED_INPUT
        else:
            x = x.contiguous()
    rows, data_form, scales_form = _quantized(shape, layout)
    data, scales = device.empty(*data_form), device.empty(*scales_form)
    if isinstance(scale, Tensor):
        g, number = scale, _READ_SCALE
    else:
        g, number = device.empty((), (), torch.float32), _FIND_SCALE if scale is None else scale
    device.quantize(
        x.data_ptr(),
        number,
        _DTYPES[x.dtype],
        rows,
        shape[-1],
        data.data_ptr(),
        scales.data_ptr(),
        g.data_ptr(),
        format_bits,
    )
    return assemble(data, scales, g, hi_first, layout)


@_on_its_device
def dequantize(device: _Device, q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    data = _aligned(q.data)
    shape = data.shape
    cols = shape[-1] * 2
    rows, form = _resized(shape, cols, dtype)
    out = device.empty(*form)
    device.dequantize(
        out.data_ptr(),
        _DTYPES[dtype],
        rows,
        cols,
        data.data_ptr(),
        q.scales.data_ptr(),
        q.global_scale.data_ptr(),
        _FORMATS[q.hi_first, q.layout],
    )
    return out


@_on_its_device
def linear(device: _Device, x: Tensor, q: QuantizedTensor, bias: Tensor | None) -> Tensor:
    shape, dtype, rows = x.shape, x.dtype, q.data.shape[0]
    (batch, form), cols = _resized(shape, rows, dtype), shape[-1]
    col_multiple = 32 if q.layout == "swizzled" else 64
    if not _few_rows(batch, cols) or cols % col_multiple or dtype == torch.float32 or not device.has_linear:
        return torch.nn.functional.linear(x, dequantize(q, dtype), bias)
    x, data, scales = _aligned(x.contiguous()), _aligned(q.data), _aligned(q.scales)
    bias = None if bias is None else bias.contiguous()
    out = device.empty(*form)
    device.linear(
        out.data_ptr(),
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        _DTYPES[dtype],
        batch,
        rows,
        cols,
        data.data_ptr(),
        scales.data_ptr(),
        q.global_scale.data_ptr(),
        _FORMATS[q.hi_first, q.layout],
    )
    return out
