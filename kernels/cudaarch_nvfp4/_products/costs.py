"""Estimate how many clocks a plan takes on a GPU, from that GPU's own limits.

Four things can hold a product back: memory, L2, the multiprocessors' arithmetic, and latency that too few
warps leave exposed. The constants belong to the kernels, not to a GPU. benchmarks/nvfp4/tuning.py fits them.
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import NamedTuple

from .._format.matrix import ceil_div
from .plan import FEW_ROWS, HOPPER, TILED, Kernel, Placement, Plan, Product

_PACKED_BYTES, _WIDE_BYTES = 4.5 / 8, 2
# Long streams of reads reach this share of the memory's nominal bandwidth, and our kernels at best this
# share of the tensor cores' nominal rate.
_MEMORY_EFFICIENCY, _TENSOR_EFFICIENCY = 0.87, 0.9
# cuBLAS reaches this share of the tensor cores' rate. It and `dequantize` take this many clocks to start.
_CUBLAS_EFFICIENCY, _CUBLAS_START = 0.87, 12000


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
    FEW_ROWS: Costs(200.0, 7.54, 519.0, 0.0293, 4120.0, 223.0, 0.183, 1860.0, 0.851),
    HOPPER: Costs(374.0, 1.66, 453.0, 0.0182, 4750.0, 179.0, 0.001, 1200.0, 0.327),
    TILED: Costs(228.0, 7.52, 529.0, 0.001, 4590.0, 640.0, 0.242, 1540.0, 0.0445),
}
# Sorting routes, gathering their tokens and adding up splits without clusters each take a launch.
_SORT, _SORT_PER_ROUTE, _GATHER, _ADD_SPLITS = 7000, 1, 3000, 3000
# This many routes find those that share their expert without being sorted. See `follow_ids` in tile.cuh.
_ROUTES_TOGETHER = 64
# Each piece of a row that a thread block reads at a time costs the memory as much as this many more columns.
_COLS_PER_PIECE = 12


def _slowest(*times: float) -> float:
    """Times that overlap still get in each other's way when they are close."""
    return math.pow(sum(each**4 for each in times), 1 / 4)


def _matrices_read(plan: Plan) -> float:
    """Assume that routes are random."""
    experts, batch = plan.product.experts, plan.product.batch
    together = min(batch, _ROUTES_TOGETHER) if plan.product.routing and not plan.sorts_routes else batch
    return batch / together * experts * (1 - math.pow(1 - 1 / experts, together))


def _busy_batch_tiles(plan: Plan) -> int:
    if not plan.product.routing:
        return plan.batch_tiles
    # The number of routes to an expert scatters around its mean, by about its root.
    matrices, tokens = _matrices_read(plan), plan.kernel.tokens
    mean = plan.product.batch / matrices
    if mean > 4 * tokens:
        return round(matrices * (mean / tokens + 0.5))
    routes = NormalDist(mean, math.sqrt(max(mean - 1, 0.01)))
    return round(matrices * (1 + sum(1 - routes.cdf(full * tokens + 0.5) for full in range(1, 6))))


def busy_thread_blocks(plan: Plan) -> int:
    """The others of a grid for experts find that they have no tokens, and end at once."""
    return _busy_batch_tiles(plan) * plan.row_tiles * plan.splits


def _step_clocks(kernel: Kernel, limits: Limits, costs: Costs) -> float:
    tensor = 16 * 128 * kernel.tokens / (limits.multiplies_per_clock / 4) / _TENSOR_EFFICIENCY
    issue = costs.issue_per_token * kernel.tokens
    # wgmma runs while other weights are decoded. With mma.sync the two times were measured to add up.
    return (
        _slowest(costs.decode + issue, tensor)
        if kernel.family == HOPPER
        else costs.decode + max(issue, tensor)
    )


def clocks(plan: Plan, limits: Limits, placement: Placement, costs: Costs) -> float:
    kernel, weights, thread_blocks = plan.kernel, plan.product.weights, busy_thread_blocks(plan)
    # The busiest multiprocessor decides. It runs `together` thread blocks at a time.
    together, waves = placement.per_multiprocessor, ceil_div(thread_blocks, placement.resident)
    busiest = ceil_div(thread_blocks * together, placement.resident) if waves > 1 else together

    steps = kernel.rows / 16 * ceil_div(plan.split_cols, kernel.stage_cols) * kernel.stage_cols / 128
    step, warps = _step_clocks(kernel, limits, costs), kernel.warps
    steps_in_flight = kernel.rows / 16 * kernel.stage_cols / 128 * kernel.stages / warps
    latency = step + costs.load_latency / steps_in_flight
    tokens = min(kernel.tokens, plan.product.batch / _busy_batch_tiles(plan))
    loaded = plan.split_cols * (kernel.rows * _PACKED_BYTES + tokens * _WIDE_BYTES)
    read = _matrices_read(plan) * weights.rows * weights.cols * _PACKED_BYTES
    read *= 1 + _COLS_PER_PIECE / kernel.stage_cols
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
    if plan.sorts_routes:
        total += _SORT + _SORT_PER_ROUTE * plan.product.batch
    if plan.gathers_tokens:
        total += _GATHER + plan.product.batch * weights.cols * _WIDE_BYTES / limits.memory_bytes_per_clock
    return total


def cublas_clocks(product: Product, limits: Limits) -> float:
    """Estimate `dequantize` into a temporary matrix, and then cuBLAS."""
    weights = product.weights.rows * product.weights.cols
    per_byte = weights / limits.memory_bytes_per_clock / _MEMORY_EFFICIENCY
    multiplying = weights * product.batch / (limits.multiplies_per_clock * limits.multiprocessors)
    product_time = _slowest(per_byte * _WIDE_BYTES, multiplying / _CUBLAS_EFFICIENCY)
    return _CUBLAS_START + per_byte * (_PACKED_BYTES + _WIDE_BYTES) + product_time
