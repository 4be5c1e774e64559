"""Allocate a product's result and launch its kernels. Like launch.py, this is written for speed."""

from __future__ import annotations

import math
from functools import cache, lru_cache

import torch
from torch import Tensor

from .. import _torch_private
from .._experts import QuantizedExperts
from .._format import Layout
from .._products.choice import choose
from .._products.device import Device
from .._products.launches import Multiplication, prepare, prepare_plain_experts
from .._products.plan import Plan, Product, Routing
from .._tensor import QuantizedTensor
from .._torch_private import Sizes
from .launch import (
    PLANS_KEPT,
    VALUE_TYPES,
    TensorSpec,
    aligned,
    allocator,
    contiguous_spec,
    dequantize,
    matrix_of,
)

device_at = cache(Device)


def _run(
    multiplication: Multiplication,
    spec: TensorSpec,
    x: Tensor,
    weights: QuantizedTensor | QuantizedExperts,
    bias: Tensor | None,
    ids: Tensor | None = None,
) -> Tensor:
    launch, scratch_bytes = multiplication
    device = x.get_device()
    empty = allocator(device)
    x, data, scales = aligned(x.contiguous()), aligned(weights.data), aligned(weights.scales)
    bias = None if bias is None else bias.contiguous()
    out = empty(*spec)
    scratch = empty((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None
    launch(
        _torch_private.current_raw_stream(device),
        out.data_ptr(),
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        data.data_ptr(),
        scales.data_ptr(),
        weights.global_scale.data_ptr(),
        0 if ids is None else ids.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
    )
    return out


@lru_cache(PLANS_KEPT)
def _plan_linear(
    index: int, shape: Sizes, dtype: torch.dtype, rows: int, hi_first: bool, layout: Layout
) -> tuple[Multiplication | None, TensorSpec]:
    device, weights = device_at(index), matrix_of((rows, shape[-1]), hi_first, layout)
    plan = choose(device, Product(VALUE_TYPES[dtype].name, math.prod(shape[:-1]), weights))
    return plan and prepare(device, plan), contiguous_spec((*shape[:-1], rows), dtype)


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None) -> Tensor:
    fused, spec = _plan_linear(x.get_device(), x.shape, x.dtype, q.data.shape[0], q.hi_first, q.layout)
    if fused is None:
        return torch.nn.functional.linear(x, dequantize(q, x.dtype), bias)
    return _run(fused, spec, x, q, bias)


@lru_cache(PLANS_KEPT)
def _plan_routed_linear(
    index: int, shape: Sizes, dtype: torch.dtype, packed: Sizes, routes: Sizes, id_type: torch.dtype
) -> tuple[Multiplication, TensorSpec]:
    device, (experts, rows, _) = device_at(index), packed
    routing = Routing(experts, 1 if len(shape) > len(routes) else routes[-1], id_type == torch.int64)
    weights = matrix_of((rows, shape[-1]), False, "swizzled")
    product = Product(VALUE_TYPES[dtype].name, math.prod(routes), weights, routing)
    plan = choose(device, product)
    multiplication = prepare(device, plan) if plan else prepare_plain_experts(device, product)
    return multiplication, contiguous_spec((*routes, rows), dtype)


def routed_linear(x: Tensor, experts: QuantizedExperts, ids: Tensor, bias: Tensor | None) -> Tensor:
    planned = _plan_routed_linear(x.get_device(), x.shape, x.dtype, experts.data.shape, ids.shape, ids.dtype)
    return _run(*planned, x, experts, bias, ids.contiguous())


def run_plan(
    device: Device,
    plan: Plan,
    x: Tensor,
    weights: QuantizedTensor | QuantizedExperts,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
) -> Tensor:
    """Run a plan of the caller's choice. The result is a matrix, and nothing is checked."""
    spec = contiguous_spec((plan.product.batch, plan.product.weights.rows), x.dtype)
    return _run(prepare(device, plan), spec, x, weights, bias, ids)
