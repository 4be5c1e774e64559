"""Estimate how many clocks a plan takes on a GPU, from that GPU's own limits.

Four things can hold a product back: memory, L2, the multiprocessors' arithmetic, and latency that too few
warps leave exposed. The constants belong to the kernels, not to a GPU. benchmarks/nvfp4/tuning.py fits them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .._format.matrix import ceil_div
from .plan import FEW_ROWS, HOPPER, TILED, Placement, Plan, Product

_PACKED_BYTES, _WIDE_BYTES = 4.5 / 8, 2
# Long streams of reads reach this share of the memory's nominal bandwidth, and our kernels at best this
# share of the tensor cores' nominal rate.
_MEMORY_EFFICIENCY, _TENSOR_EFFICIENCY = 0.87, 0.92
# cuBLAS reaches this share of the tensor cores' rate. It and `dequantize` take this many clocks to start.
_CUBLAS_EFFICIENCY, _CUBLAS_START = 0.78, 12000


class Limits(NamedTuple):
    multiprocessors: int
    memory_bytes_per_clock: float
    multiplies_per_clock: int
    """This is what the tensor cores of one multiprocessor do."""
    has_clusters: bool


class Costs(NamedTuple):
    """These are in clocks. A step is 128 columns of 16 rows, which one warp decodes and multiplies."""

    decode: float
    """What a step takes of one of a multiprocessor's four schedulers."""
    issue_per_token: float
    """What each token of the tile adds to that."""
    load_latency: float
    """What a warp waits for its loads in each step, if its pipeline holds only that one."""
    l2_per_byte: float
    wave: float
    """What each wave of thread blocks takes to start and to finish."""
    warp: float
    """What the start and the end of a warp take of its scheduler."""
    store_per_sum: float
    split: float
    split_per_sum: float


COSTS = {
    FEW_ROWS: Costs(213, 7.34, 453, 0.0281, 4350, 138, 0.136, 1970, 0.816),
    TILED: Costs(241, 7.38, 693, 0.001, 4920, 522, 0.216, 1630, 0.0431),
    HOPPER: Costs(376, 1.74, 443, 0.0183, 4770, 180, 0.001, 1170, 0.329),
}
# Sorting routes and adding up splits without clusters each take a launch of their own.
_SORT, _ADD_SPLITS = 7000, 3000
# Unsorted routes to the same expert run apart, and this share of them finds its weights gone from L2.
_READ_AGAIN = 0.5


def _slowest(*times: float) -> float:
    """Times that overlap still get in each other's way when they are close."""
    return math.pow(sum(each**4 for each in times), 1 / 4)


def _used_experts(product: Product) -> float:
    """Return how many matrices are read, if routes are random."""
    experts = product.routing.experts if product.routing else 1
    return experts * (1 - (1 - 1 / experts) ** product.batch)


def _busy_batch_tiles(plan: Plan) -> int:
    if not plan.sorts_routes:
        return plan.batch_tiles
    # An expert's routes scatter around their mean by its root, and its last group is half empty on average.
    used, tokens = _used_experts(plan.product), plan.kernel.tokens
    mean = plan.product.batch / used
    spills = min(max((mean + 2 * mean**0.5 - tokens) / (4 * mean**0.5), 0), 1)
    return round(used * max(1 + spills, mean / tokens + 0.5 if mean > tokens else 0))


def busy_thread_blocks(plan: Plan) -> int:
    """The others of a grid for sorted routes find their group empty, and end at once."""
    return _busy_batch_tiles(plan) * plan.row_tiles * plan.splits


def clocks(plan: Plan, limits: Limits, placement: Placement, costs: Costs) -> float:
    kernel, weights, thread_blocks = plan.kernel, plan.product.weights, busy_thread_blocks(plan)
    # The busiest multiprocessor decides. It runs `together` thread blocks at a time.
    together, waves = placement.per_multiprocessor, ceil_div(thread_blocks, placement.resident)
    busiest = ceil_div(thread_blocks * together, placement.resident) if waves > 1 else together

    steps = kernel.rows / 16 * ceil_div(plan.split_cols, kernel.stage_cols) * kernel.stage_cols / 128
    issue = costs.decode + costs.issue_per_token * kernel.tokens
    tensor = 16 * 128 * kernel.tokens / (limits.multiplies_per_clock / 4) / _TENSOR_EFFICIENCY
    step, warps = _slowest(issue, tensor), kernel.warps
    steps_in_flight = kernel.rows / 16 * kernel.stage_cols / 128 * kernel.stages / warps
    latency = step + costs.load_latency / steps_in_flight
    tokens = min(kernel.tokens, plan.product.batch / _busy_batch_tiles(plan))
    loaded = plan.split_cols * (kernel.rows * _PACKED_BYTES + tokens * _WIDE_BYTES)
    matrices = _used_experts(plan.product)
    if plan.product.routing and not plan.sorts_routes:
        matrices += _READ_AGAIN * (plan.product.batch - matrices)
    read = matrices * weights.rows * weights.cols * _PACKED_BYTES
    streaming = _slowest(
        busiest * (steps * step + warps * costs.warp) / 4,
        waves * steps / warps * latency,
        thread_blocks * loaded / limits.multiprocessors * costs.l2_per_byte,
        read / limits.memory_bytes_per_clock / _MEMORY_EFFICIENCY,
    )

    sums = busiest * kernel.rows * tokens
    # A wave that starts late hides behind thread blocks that are still running.
    total = streaming + costs.wave * (1 + (waves - 1) / math.sqrt(together)) + sums * costs.store_per_sum
    if plan.splits > 1:
        total += sums * costs.split_per_sum + (waves * costs.split if limits.has_clusters else _ADD_SPLITS)
    return total + _SORT * plan.sorts_routes


def cublas_clocks(product: Product, limits: Limits) -> float:
    """Estimate `dequantize` into a temporary matrix, and then cuBLAS."""
    weights = product.weights.rows * product.weights.cols
    per_byte = weights / limits.memory_bytes_per_clock / _MEMORY_EFFICIENCY
    multiplying = weights * product.batch / (limits.multiplies_per_clock * limits.multiprocessors)
    product_time = _slowest(per_byte * _WIDE_BYTES, multiplying / _CUBLAS_EFFICIENCY)
    return _CUBLAS_START + per_byte * (_PACKED_BYTES + _WIDE_BYTES) + product_time
