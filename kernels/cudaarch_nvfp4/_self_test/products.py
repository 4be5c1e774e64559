"""Compare the products with float64."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .. import QuantizedTensor, dequantize, linear, quantize, quantize_experts, routed_linear, scaled_mm
from .._checks import FLOATS
from .._operations import matmul, tensor_cores
from .._operations.launch import VALUE_TYPES, matrix_of
from .._products import choice
from .._products.plan import Plan, Product, Routing
from . import FORMATS, Outcome

# These are M, N and K of the products. K leaves a partial tile of scales, and one N a partial tile of rows.
_HEIGHTS, _WIDTHS, _DEPTH = (1, 16, 41, 300), (256, 523), 2080
_EXPERTS, _EXPERTS_PER_TOKEN = 5, 2
# Tensor cores truncate as they add, so their float32 sums may be this far off.
_SUMMING_ERROR = 2.0**-15

# This takes an input, weights and a bias. It returns its result, and the input's values as it used them.
Operation = Callable[[Tensor, QuantizedTensor, Tensor | None], tuple[Tensor, Tensor]]


class _Expected(NamedTuple):
    exact: Tensor
    allowed_error: float
    dtype: torch.dtype


def _error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.cpu().double() - exact).norm() / exact.norm())


def _expect(operation: Callable[..., Tensor], operands: tuple[Tensor, ...], dtype: torch.dtype) -> _Expected:
    exact = operation(*(each.double() for each in operands))
    # torch's own product shows what rounding costs in this type, under settings such as TF32.
    baseline = operation(*(each.to("cuda", dtype) for each in operands))
    return _Expected(exact, max(2 * _error(baseline, exact), _SUMMING_ERROR), dtype)


def _judge(cases: Iterable[tuple[str, Tensor, _Expected]]) -> Outcome:
    shares = []
    for name, actual, expected in cases:
        error = _error(actual, expected.exact)
        if actual.dtype != expected.dtype or not error <= expected.allowed_error:
            return False, f"relative error {error:.1e} for {name}"
        shares.append(error / expected.allowed_error)
    return True, f"{len(shares)} products, with at most {max(shares):.0%} of the allowed error"


def _bias(*shape: int, dtype: torch.dtype) -> Tensor:
    """The bias is as large as the sums, so that a product without it is far off."""
    bias: Tensor = torch.randn(shape) * _DEPTH**0.5
    return bias.to(dtype)


def _dense_cases(operation: Operation) -> Iterator[tuple[str, Tensor, _Expected]]:
    weights = [quantize(torch.randn(width, _DEPTH), None, *each) for width, each in product(_WIDTHS, FORMATS)]
    for q, dtype, rows, has_bias in product(weights, FLOATS, _HEIGHTS, (False, True)):
        x, bias = torch.randn(rows, _DEPTH).to(dtype), _bias(q.shape[0], dtype=dtype)
        actual, values = operation(x, q.to("cuda"), bias.cuda() if has_bias else None)
        operands = values, dequantize(q, torch.float32), bias * has_bias
        name = f"M={rows}, N={q.shape[0]}, {dtype}, {q.layout}, hi_first={q.hi_first}, bias={has_bias}"
        yield name, actual, _expect(torch.nn.functional.linear, operands, dtype)


def check_linear() -> Outcome:
    return _judge(_dense_cases(lambda x, q, bias: (linear(x.cuda(), q, bias), x)))


def check_scaled_mm() -> Outcome:
    if not tensor_cores.available(torch.cuda.current_device()):
        return True, "does not apply (this GPU has no FP4 tensor cores)"

    def operation(x: Tensor, q: QuantizedTensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        a = quantize(x, None, *FORMATS[len(x) % 2])
        return scaled_mm(a.to("cuda"), q, bias, x.dtype), dequantize(a, torch.float32)

    return _judge(_dense_cases(operation))


def check_each_kernel() -> Outcome:
    """`linear` reaches only the kernels that suit its sizes, so this runs each of them by name."""
    device = matmul.device_at(torch.cuda.current_device())
    if not device.kernels:
        return True, "does not apply (the code for this GPU uses no tensor cores)"
    q = quantize(torch.randn(522, _DEPTH))

    def cases() -> Iterator[tuple[str, Tensor, _Expected]]:
        for dtype in (torch.bfloat16, torch.float16):
            x, bias = torch.randn(300, _DEPTH).to(dtype), _bias(q.shape[0], dtype=dtype)
            expected = _expect(torch.nn.functional.linear, (x, dequantize(q, torch.float32), bias), dtype)
            sizes = Product(VALUE_TYPES[dtype].name, len(x), matrix_of(q.shape, q.hi_first, q.layout))
            for kernel, splits in product(device.kernels, (1, 3)):
                if kernel.values == sizes.values:
                    plan = Plan(sizes, kernel, splits)
                    actual = matmul.run_plan(device, plan, x.cuda(), q.to("cuda"), bias.cuda())
                    yield f"{kernel.name} with {splits} splits", actual, expected

    passed, detail = _judge(cases())
    return passed, f"{', '.join(sorted({each.family for each in device.kernels}))}: {detail}"


def check_experts() -> Outcome:
    """Besides what `routed_linear` chooses, this runs one plan of each kernel, sorted and not."""
    # Each expert has a global scale of its own.
    sizes = torch.arange(1, _EXPERTS + 1).view(-1, 1, 1)
    experts = quantize_experts(torch.randn(_EXPERTS, 200, _DEPTH) * sizes)
    weights = torch.cat([dequantize(each, torch.float32) for each in experts])
    device, experts = matmul.device_at(torch.cuda.current_device()), experts.to("cuda")
    matrix, routing = (
        matrix_of(experts.shape[1:], False, "swizzled"),
        Routing(_EXPERTS, _EXPERTS_PER_TOKEN, True),
    )

    def cases(dtype: torch.dtype, tokens: int) -> Iterator[tuple[str, Tensor, _Expected]]:
        x, bias = torch.randn(tokens, _DEPTH).to(dtype), _bias(*experts.shape[:2], dtype=dtype)
        ids = torch.rand(tokens, _EXPERTS).topk(_EXPERTS_PER_TOKEN).indices

        def pick(*operands: Tensor) -> Tensor:
            every = torch.nn.functional.linear(*operands).cpu().view(tokens, _EXPERTS, -1)
            return every.take_along_dim(ids[..., None], dim=1)

        name, expected = f"{tokens} tokens, {dtype}", _expect(pick, (x, weights, bias.flatten()), dtype)
        yield name, routed_linear(x.cuda(), experts, ids.cuda(), bias.cuda()), expected
        plans = choice.plans(device, Product(VALUE_TYPES[dtype].name, ids.numel(), matrix, routing))
        for plan in {(each.kernel.family, each.sorts_routes): each for each in plans}.values():
            actual = matmul.run_plan(device, plan, x.cuda(), experts, bias.cuda(), ids.cuda())
            yield f"{name}, {plan.kernel.name}", actual.view(*ids.shape, -1), expected

    return _judge(case for each in product(FLOATS, _HEIGHTS) for case in cases(*each))
