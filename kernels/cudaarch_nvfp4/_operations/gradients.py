"""The operators' backward passes. Quantized weights are constants, and any other gradient is refused."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._experts import QuantizedExperts
from . import launch, operators
from .operators import DEVICES, NAMESPACE


@torch.library.custom_op(f"{NAMESPACE}::tie", mutates_args=())
def link_to_input(g: Tensor, x: Tensor) -> Tensor:
    """Copy `g`, so that autograd sees it as a function of `x` and backward can refuse the gradient.

    The codes are integers, so the scale is the only output that can carry that link.
    """
    return g.clone()


@link_to_input.register_fake
def _(g: Tensor, x: Tensor) -> Tensor:
    return torch.empty_like(g)


# The refusal is an operator so that a compiled graph raises when backward runs, not when it is traced.
@torch.library.custom_op(f"{NAMESPACE}::refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(
        "NVFP4 has no gradient through quantization or scaled_mm: quantize x.detach(), or under "
        "torch.no_grad(). Only linear and routed_linear have one, for their x and bias"
    )


@_refuse_gradient.register_fake
def _(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _save_input_types(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.input_types = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]


def _refusals(ctx: Any, grad: Tensor, first: int = 0) -> tuple[Tensor | None, ...]:
    wanted = list(zip(ctx.needs_input_grad, ctx.input_types, strict=True))[first:]
    return tuple(_refuse_gradient(grad, *types) if needed else None for needed, types in wanted)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _save_input_types(ctx, inputs, output)
    ctx.save_for_backward(*inputs[2:5])
    ctx.format = inputs[5:7]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = grad @ operators.dequantize(*ctx.saved_tensors, *ctx.format, grad.dtype)
    if ctx.needs_input_grad[1]:
        bias_grad = grad.sum_to_size(grad.shape[-1])
    return x_grad, bias_grad, *_refusals(ctx, grad, first=2)


def register_as_linear(operator: Any) -> None:
    """Give the gradients of `linear` to an operator whose first arguments are those of `linear`."""
    operator.register_autograd(_linear_backward, setup_context=_save_weights)


# The tag keeps torch.compile from capturing this operator in a CUDA graph.
@torch.library.custom_op(
    f"{NAMESPACE}::route_gradients", mutates_args=(), device_types=DEVICES, tags=[torch.Tag.cudagraph_unsafe]
)
def route_gradients(grad: Tensor, ids: Tensor, data: Tensor, scales: Tensor, g: Tensor) -> Tensor:
    """Return the gradient of each route's input, dequantizing one expert at a time.

    This waits for the GPU once, to learn how many routes each expert has.
    """
    if grad.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "the gradient of routed_linear waits for the GPU, so a CUDA graph cannot hold it: "
            "call backward outside the capture"
        )
    experts = QuantizedExperts(data, scales.view(torch.float8_e4m3fn), g)
    count, rows, cols = experts.shape
    dequantize = launch.dequantize if grad.is_cuda else reference.dequantize
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    starts = torch.searchsorted(sorted_ids, torch.arange(count + 1, device=ids.device)).tolist()
    upstream, out = grad.reshape(len(order), rows), grad.new_zeros((len(order), cols))
    with torch.autocast(grad.device.type, enabled=False):
        for index, (start, end) in enumerate(pairwise(starts)):
            if start < end:
                routes = order[start:end]
                out[routes] = upstream[routes] @ dequantize(experts[index], grad.dtype)
    return out.view(*ids.shape, cols)


@route_gradients.register_fake
def _(grad: Tensor, ids: Tensor, data: Tensor, *rest: object) -> Tensor:
    return grad.new_empty((*ids.shape, data.shape[2] * 2))


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _save_input_types(ctx, inputs, output)
    x, _, ids, *parts = inputs
    ctx.save_for_backward(ids, *parts)
    ctx.is_input_shared = x.ndim == ids.ndim


def _routed_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad = bias_grad = None
    ids, data, scales, g = ctx.saved_tensors
    if ctx.needs_input_grad[0]:
        x_grad = route_gradients(grad, ids, data, scales, g)
        x_grad = x_grad.sum(-2) if ctx.is_input_shared else x_grad
    if ctx.needs_input_grad[1]:
        count, rows, _ = data.shape
        # Ids outside the stack add to a spare row at either end.
        targets = ids.flatten().clamp(-1, count) + 1
        sums = grad.new_zeros((count + 2, rows), dtype=torch.float32)
        bias_grad = sums.index_add(0, targets, grad.reshape(ids.numel(), rows).float())[1:-1].to(grad.dtype)
    return x_grad, bias_grad, *_refusals(ctx, grad, first=2)


register_as_linear(operators.linear)
operators.routed_linear.register_autograd(_routed_linear_backward, setup_context=_save_experts)
for _operator in (operators.global_scale, link_to_input, operators.dequantize, operators.scaled_mm):
    _operator.register_autograd(_refusals, setup_context=_save_input_types)
