"""The public operations: check the arguments, then take the shortest route that is right."""

from __future__ import annotations

from numbers import Real

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _checks, _cuda, _ops, _tensor_cores, reference
from ._layout import Layout
from ._tensor import QuantizedTensor, check_format


def _direct(tensor: Tensor, wants_gradient: bool) -> bool:
    """Whether nothing is watching, so that torch's dispatcher, dearer than a small kernel, can be skipped."""
    if forward_ad._current_level >= 0:  # torch would take a custom operator's tangent to be zero
        raise RuntimeError("NVFP4 has no forward-mode gradients: call it outside jvp and dual_level")
    return (
        not is_compiling()
        and (type(tensor) is Tensor or type(tensor) is torch.nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and not (wants_gradient and torch.is_grad_enabled())
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def _given_scale(scale: Tensor | float, x: Tensor) -> Tensor | float:
    """The caller's scale: a checked number if the host has it, or else a float32 scalar beside `x`."""
    if not isinstance(scale, Tensor):
        if isinstance(scale, bool) or not isinstance(scale, (float, int, Real)):
            raise TypeError(f"global_scale must be a number or a tensor, not {scale!r}")
        _checks.check_scale_value(scale)
        return float(scale)
    if scale.ndim:
        if scale.numel() != 1:
            raise ValueError(f"global_scale must be one number, not a tensor of shape {tuple(scale.shape)}")
        scale = scale.reshape(())
    if scale.is_cpu and _direct(scale, scale.requires_grad):
        return _given_scale(scale.item(), x)
    if scale.dtype != torch.float32 or scale.device != x.device:
        return scale.to(x.device, torch.float32)
    return scale


def _found_scale(x: Tensor) -> Tensor:
    if not _direct(x, x.requires_grad):
        scale: Tensor = _ops.global_scale(x)
        return scale
    return _cuda.global_scale(x) if x.is_cuda else reference.global_scale(x)


def global_scale(x: Tensor) -> Tensor:
    """The scale that `quantize` chooses for `x`: its largest finite magnitude / 2688, as a float32 scalar."""
    _checks.check_values(x)
    return _found_scale(x)


def quantize(
    x: Tensor, global_scale: Tensor | float | None = None, hi_first: bool = False, layout: Layout = "swizzled"
) -> QuantizedTensor:
    """`x`, of shape `[..., K]` with K a multiple of 16, in NVFP4.

    A `global_scale` that is a float32 scalar on the GPU of `x` is shared with the result, not copied.

    >>> q = quantize(torch.tensor([6.0, -3.0, 0.4, 5.1] * 4), global_scale=1.0)
    >>> dequantize(q)[:4].tolist()
    [6.0, -3.0, 0.5, 6.0]
    """
    _checks.check_values(x)
    _checks.check_blocks(x)
    check_format(hi_first, layout)
    scale = None if global_scale is None else _given_scale(global_scale, x)
    direct = _direct(x, x.requires_grad)
    if direct and x.is_cuda:
        return _cuda.quantize(x, scale, hi_first, layout)
    x = x.contiguous()
    if not isinstance(scale, Tensor):
        scale = _found_scale(x) if scale is None else x.new_full((), scale, dtype=torch.float32)
    if direct:
        return reference.quantize(x, scale, hi_first, layout)
    swizzled = layout == "swizzled"
    data, scales = _ops.quantize(x.detach(), scale.detach(), hi_first, swizzled)
    if x.requires_grad and torch.is_grad_enabled() and not scale.requires_grad:
        scale = _ops.tie(scale, x)
    return _ops.unflatten(data, scales, scale, hi_first, swizzled)


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `q`, rounded to `dtype` and held within its finite range."""
    _checks.check_quantized("q", q)
    _checks.check_dtype("dtype", dtype)
    if not _direct(q.data, q.requires_grad):
        out: Tensor = _ops.dequantize(*_ops.flatten(q), dtype)
        return out
    return _cuda.dequantize(q, dtype) if q.data.is_cuda else reference.dequantize(q, dtype)


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """`x @ dequantize(q).T + bias` in the type of `x`, which is not quantized. Sums are float32."""
    _checks.check_values(x)
    _checks.check_quantized("q", q)
    _checks.check_product(x, q, bias)
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        x = x.to(torch.get_autocast_dtype(kind))
        bias = None if bias is None else bias.to(x.dtype)
    _checks.check_bias_dtype(bias, x.dtype)
    if not _direct(x, x.requires_grad or q.requires_grad or (bias is not None and bias.requires_grad)):
        out: Tensor = _ops.linear(x, bias, *_ops.flatten(q))
        return out
    return _cuda.linear(x, q, bias) if x.is_cuda else reference.linear(x, q, bias)


def scaled_mm(
    qa: QuantizedTensor, qb: QuantizedTensor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`dequantize(qa) @ dequantize(qb).T + bias` on FP4 tensor cores, for shapes `[..., K]` and `[N, K]`."""
    _checks.check_quantized("qa", qa)
    _checks.check_quantized("qb", qb)
    _checks.check_dtype("dtype", dtype)
    _checks.check_product(qa, qb, bias)
    _checks.check_bias_dtype(bias, dtype)
    _tensor_cores.check_sizes(qb)
    if not _direct(
        qa.data, qa.requires_grad or qb.requires_grad or (bias is not None and bias.requires_grad)
    ):
        out: Tensor = _ops.scaled_mm(*_ops.flatten(qa), *_ops.flatten(qb), bias, dtype)
        return out
    return _tensor_cores.scaled_mm(qa, qb, bias, dtype)
