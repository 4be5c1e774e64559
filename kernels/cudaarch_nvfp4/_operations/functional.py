"""The public operations. Each checks its arguments, then runs directly or as a torch operator."""

from __future__ import annotations

from numbers import Real

import torch
from torch import Tensor

from .. import _checks, reference
from .._experts import QuantizedExperts
from .._format import Layout
from .._tensor import QuantizedTensor, check_format
from .._torch_private import can_skip_dispatcher
from . import gradients, launch, matmul, operators, tensor_cores
from .repeats import Repeats

_quantizers: Repeats[launch.Quantizer] = Repeats()


def given_scale(scale: Tensor | float, x: Tensor) -> Tensor | float:
    """Return a checked number if the value is on the host, or else a float32 scalar on the device of `x`."""
    if not isinstance(scale, Tensor):
        if isinstance(scale, bool) or not isinstance(scale, (float, int, Real)):
            raise TypeError(f"global_scale must be a number or a tensor, not {scale!r}")
        _checks.check_scale_value(scale)
        return float(scale)
    if scale.ndim:
        if scale.numel() != 1:
            raise ValueError(f"global_scale must be one number, not a tensor of shape {tuple(scale.shape)}")
        scale = scale.reshape(())
    if scale.is_cpu and can_skip_dispatcher(scale, scale.requires_grad):
        return given_scale(scale.item(), x)
    if scale.dtype != torch.float32 or scale.device != x.device:
        return scale.to(x.device, torch.float32)
    return scale


def _computed_scale(x: Tensor) -> Tensor:
    if not can_skip_dispatcher(x, x.requires_grad):
        scale: Tensor = operators.global_scale(x)
        return scale
    return launch.global_scale(x) if x.is_cuda else reference.global_scale(x)


def global_scale(x: Tensor) -> Tensor:
    """Return the float32 scale that `quantize` chooses for `x`: its largest finite magnitude / 2688."""
    _checks.check_values(x)
    return _computed_scale(x)


def quantize(
    x: Tensor, global_scale: Tensor | float | None = None, hi_first: bool = False, layout: Layout = "swizzled"
) -> QuantizedTensor:
    """Convert `x` to NVFP4. Its shape is `[..., K]`, and K must be a multiple of 16.

    A `global_scale` that is a float32 scalar on the GPU of `x` is shared with the result, not copied.

    >>> q = quantize(torch.tensor([6.0, -3.0, 0.4, 5.1] * 4), global_scale=1.0)
    >>> dequantize(q)[:4].tolist()
    [6.0, -3.0, 0.5, 6.0]
    """
    key = None
    if type(x) is Tensor is type(global_scale) and type(hi_first) is bool and type(layout) is str:
        key = x.shape, hi_first, layout
        if run := _quantizers.recall(key, (x, global_scale)):
            return run(x, global_scale)
    _checks.check_values(x)
    check_format(hi_first, layout)
    scale = None if global_scale is None else given_scale(global_scale, x)
    direct = can_skip_dispatcher(x, x.requires_grad)
    if direct and x.is_cuda:
        kind: type = type(scale)
        run = launch.quantizer(x.get_device(), x.shape, x.dtype, x.is_contiguous(), hi_first, layout, kind)
        if key and isinstance(scale, Tensor) and scale is global_scale:
            _quantizers.remember(key, (x, scale), run)
        return run(x, scale)
    _checks.check_blocks(x.shape)
    x = x.contiguous()
    if not isinstance(scale, Tensor):
        scale = _computed_scale(x) if scale is None else x.new_full((), scale, dtype=torch.float32)
    if direct:
        return reference.quantize(x, scale, hi_first, layout)
    swizzled = layout == "swizzled"
    data, scales = operators.quantize(x.detach(), scale.detach(), hi_first, swizzled)
    if x.requires_grad and torch.is_grad_enabled() and not scale.requires_grad:
        scale = gradients.link_to_input(scale, x)
    return operators.unflatten(data, scales, scale, hi_first, swizzled)


def quantize_experts(weights: Tensor) -> QuantizedExperts:
    """Convert weights of shape `[experts, N, K]` to NVFP4, with a global scale for each expert."""
    _checks.check_values(weights)
    if weights.ndim != 3:
        raise ValueError(f"the weights of experts must be [experts, N, K], not {tuple(weights.shape)}")
    return QuantizedExperts.stack(quantize(each) for each in weights.detach())


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return the values of `q`, rounded to `dtype` and clamped to its finite range."""
    q = _checks.as_quantized("q", q)
    _checks.check_dtype("dtype", dtype)
    if not can_skip_dispatcher(q.data, q.requires_grad):
        out: Tensor = operators.dequantize(*operators.flatten(q), dtype)
        return out
    return launch.dequantize(q, dtype) if q.data.is_cuda else reference.dequantize(q, dtype)


def in_result_type(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        x = x.to(torch.get_autocast_dtype(kind))
        bias = None if bias is None else bias.to(x.dtype)
    _checks.check_bias_dtype(bias, x.dtype)
    return x, bias


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ dequantize(q).T + bias` in the type of `x`, with float32 sums. `x` is not quantized."""
    _checks.check_values(x)
    q = _checks.as_quantized("q", q)
    _checks.check_product(x, q, bias)
    x, bias = in_result_type(x, bias)
    if not can_skip_dispatcher(
        x, x.requires_grad or q.requires_grad or (bias is not None and bias.requires_grad)
    ):
        out: Tensor = operators.linear(x, bias, *operators.flatten(q))
        return out
    return matmul.linear(x, q, bias) if x.is_cuda else reference.linear(x, q, bias)


def routed_linear(x: Tensor, experts: QuantizedExperts, ids: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `linear` to each token with each of its experts. The result is `[..., k, N]` for ids `[..., k]`.

    `x` is `[..., K]`, or `[..., k, K]` with an input for each id. An id outside the stack gives zeros.
    `x` and `bias` have gradients. Computing that of `x` waits for the GPU.

    >>> experts = quantize_experts(torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1).repeat(1, 1, 16))
    >>> routed_linear(torch.ones(2, 16), experts, torch.tensor([[2, 0], [1, -1]])).round().tolist()
    [[[48.0], [16.0]], [[32.0], [0.0]]]
    """
    _checks.check_values(x)
    _checks.check_routed_product(x, experts, ids, bias)
    x, bias = in_result_type(x, bias)
    if not can_skip_dispatcher(
        x, x.requires_grad or experts.global_scale.requires_grad or (bias is not None and bias.requires_grad)
    ):
        scales = experts.scales.view(torch.uint8)
        out: Tensor = operators.routed_linear(x, bias, ids, experts.data, scales, experts.global_scale)
        return out
    product = matmul.routed_linear if x.is_cuda else reference.routed_linear
    return product(x, experts, ids, bias)


def scaled_mm(
    qa: QuantizedTensor, qb: QuantizedTensor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Compute `dequantize(qa) @ dequantize(qb).T + bias` on FP4 tensor cores.

    The shapes are `[..., K]` and `[N, K]`.
    """
    qa = _checks.as_quantized("qa", qa)
    qb = _checks.as_quantized("qb", qb)
    _checks.check_dtype("dtype", dtype)
    _checks.check_product(qa, qb, bias)
    _checks.check_bias_dtype(bias, dtype)
    tensor_cores.check_sizes(qb)
    if not can_skip_dispatcher(
        qa.data, qa.requires_grad or qb.requires_grad or (bias is not None and bias.requires_grad)
    ):
        out: Tensor = operators.scaled_mm(*operators.flatten(qa), *operators.flatten(qb), bias, dtype)
        return out
    return tensor_cores.scaled_mm(qa, qb, bias, dtype)
