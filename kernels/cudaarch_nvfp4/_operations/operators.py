"""The operations as torch operators, for compilers, tracers and autograd. Plain eager calls skip them.

gradients.py gives them their backward passes.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _checks, reference
from .._experts import QuantizedExperts
from .._format import Layout, data_shape, scales_shape
from .._tensor import QuantizedTensor
from . import launch, matmul, tensor_cores

# Several wheels may bundle this package, so each copy registers its operators under its own name.
NAMESPACE = _checks.PACKAGE.replace(".", "__")
DEVICES = ("cpu", "cuda")


def _layout(swizzled: bool) -> Layout:
    return "swizzled" if swizzled else "linear"


def flatten(q: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor, bool, bool]:
    """Turn `q` into operator arguments. Scales are passed as uint8, since parts of torch refuse float8."""
    return q.data, q.scales.view(torch.uint8), q.global_scale, q.hi_first, q.layout == "swizzled"


def unflatten(data: Tensor, scales: Tensor, g: Tensor, hi_first: bool, swizzled: bool) -> QuantizedTensor:
    return QuantizedTensor(
        data, scales.view(torch.float8_e4m3fn), g, hi_first=hi_first, layout=_layout(swizzled)
    )


@torch.library.custom_op(f"{NAMESPACE}::global_scale", mutates_args=(), device_types=DEVICES)
def global_scale(x: Tensor) -> Tensor:
    _checks.check_values(x)
    return launch.global_scale(x) if x.is_cuda else reference.global_scale(x)


@global_scale.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


@torch.library.custom_op(f"{NAMESPACE}::quantize", mutates_args=(), device_types=DEVICES)
def quantize(x: Tensor, g: Tensor, hi_first: bool, swizzled: bool) -> tuple[Tensor, Tensor]:
    _checks.check_values(x)
    _checks.check_blocks(x.shape)
    _checks.check_scale_tensor(g, x)
    layout = _layout(swizzled)
    q = launch.quantize(x, g, hi_first, layout) if x.is_cuda else reference.quantize(x, g, hi_first, layout)
    return q.data, q.scales.view(torch.uint8)


def fake_quantize(x: Tensor, g: Tensor, hi_first: bool, swizzled: bool) -> tuple[Tensor, Tensor]:
    return (
        x.new_empty(data_shape(x.shape), dtype=torch.uint8),
        x.new_empty(scales_shape(x.shape, _layout(swizzled)), dtype=torch.uint8),
    )


quantize.register_fake(fake_quantize)


@torch.library.custom_op(f"{NAMESPACE}::dequantize", mutates_args=(), device_types=DEVICES)
def dequantize(
    data: Tensor, scales: Tensor, g: Tensor, hi_first: bool, swizzled: bool, dtype: torch.dtype
) -> Tensor:
    _checks.check_dtype("dtype", dtype)
    q = unflatten(data, scales, g, hi_first, swizzled)
    return launch.dequantize(q, dtype) if data.is_cuda else reference.dequantize(q, dtype)


@dequantize.register_fake
def _(data: Tensor, scales: Tensor, g: Tensor, hi_first: bool, swizzled: bool, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*data.shape[:-1], data.shape[-1] * 2), dtype=dtype)


def checked_weights(
    x: Tensor, bias: Tensor | None, data: Tensor, scales: Tensor, g: Tensor, hi_first: bool, swizzled: bool
) -> QuantizedTensor:
    """Check the arguments of `linear`, and return its weights."""
    q = unflatten(data, scales, g, hi_first, swizzled)
    _checks.check_values(x)
    _checks.check_product(x, q, bias)
    _checks.check_bias_dtype(bias, x.dtype)
    return q


@torch.library.custom_op(f"{NAMESPACE}::linear", mutates_args=(), device_types=DEVICES)
def linear(
    x: Tensor, bias: Tensor | None, data: Tensor, scales: Tensor, g: Tensor, hi_first: bool, swizzled: bool
) -> Tensor:
    q = checked_weights(x, bias, data, scales, g, hi_first, swizzled)
    return (matmul.linear(x, q, bias) if x.is_cuda else reference.linear(x, q, bias)).contiguous()


def fake_linear(x: Tensor, bias: Tensor | None, data: Tensor, *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], data.shape[0]))


linear.register_fake(fake_linear)


@torch.library.custom_op(f"{NAMESPACE}::routed_linear", mutates_args=(), device_types=DEVICES)
def routed_linear(
    x: Tensor, bias: Tensor | None, ids: Tensor, data: Tensor, scales: Tensor, g: Tensor
) -> Tensor:
    experts = QuantizedExperts(data, scales.view(torch.float8_e4m3fn), g)
    _checks.check_values(x)
    _checks.check_routed_product(x, experts, ids, bias)
    _checks.check_bias_dtype(bias, x.dtype)
    product = matmul.routed_linear if x.is_cuda else reference.routed_linear
    return product(x, experts, ids, bias)


@routed_linear.register_fake
def _(x: Tensor, bias: Tensor | None, ids: Tensor, data: Tensor, *rest: object) -> Tensor:
    return x.new_empty((*ids.shape, data.shape[1]))


@torch.library.custom_op(f"{NAMESPACE}::scaled_mm", mutates_args=(), device_types=DEVICES)
def scaled_mm(
    a_data: Tensor,
    a_scales: Tensor,
    a_g: Tensor,
    a_hi_first: bool,
    a_swizzled: bool,
    b_data: Tensor,
    b_scales: Tensor,
    b_g: Tensor,
    b_hi_first: bool,
    b_swizzled: bool,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    a = unflatten(a_data, a_scales, a_g, a_hi_first, a_swizzled)
    b = unflatten(b_data, b_scales, b_g, b_hi_first, b_swizzled)
    return tensor_cores.scaled_mm(a, b, bias, dtype)


@scaled_mm.register_fake
def _(*arguments: Any) -> Tensor:
    a_data, b_data, dtype = arguments[0], arguments[5], arguments[-1]
    out: Tensor = a_data.new_empty((*a_data.shape[:-1], b_data.shape[0]), dtype=dtype)
    return out
