"""Choose the plan that should be fastest on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from .._format.matrix import ceil_div
from . import costs
from .device import Device
from .plan import FEW_ROWS, HOPPER, Kernel, Plan, Product

# A cluster of more than eight needs an opt-in that not every GPU grants, and seven pack badly into a GPC.
_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_LEAST_SPLIT_COLS = 256
# Near a tie our kernels win, as they need no temporary matrix.
_CUBLAS_MARGIN = 1.1
# few_rows.cu loads and decodes the weights again for each few tokens, which pays only for small matrices.
_MOST_FEW_ROWS = 64
# More waves than this are even enough without splits.
_MOST_SPLIT_WAVES = 3
# sort_routes.cu counts in 48 KB of shared memory.
_MOST_SORTED_EXPERTS = 8192
# The kernels count columns, blocks of weights and vectors of x in 32 bits.
_MOST_COLS, _MOST_WEIGHTS, _MOST_VALUES = 1 << 24, 1 << 35, 1 << 34
_MOST_THREAD_BLOCKS, _MOST_GRID_ROWS, _MOST_MAP_ROWS = (1 << 31) - 1, 65535, 1 << 31


def choose(device: Device, product: Product) -> Plan | None:
    """Return None if no kernel takes this product, or if dequantizing for cuBLAS would be faster."""
    # Tiles hold multiples of 16 tokens, so one choice serves many batches. Choosing is slow.
    batch = product.batch if product.batch <= 16 else ceil_div(product.batch, 16) * 16
    plan = _choose(device, product._replace(batch=batch))
    return plan and plan._replace(product=product)


@lru_cache(4096)
def _choose(device: Device, product: Product) -> Plan | None:
    estimates = {plan: estimate(device, plan) for plan in plans(device, product)}
    best = min(estimates, key=estimates.__getitem__, default=None)
    if best is None or product.routing:
        return best
    return None if _CUBLAS_MARGIN * costs.cublas_clocks(product, device.limits) < estimates[best] else best


def estimate(device: Device, plan: Plan) -> float:
    placement = device.place(plan.kernel, plan.splits, costs.busy_thread_blocks(plan))
    return costs.clocks(plan, device.limits, placement, costs.COSTS[plan.kernel.family])


def plans(device: Device, product: Product) -> Iterator[Plan]:
    """Yield each way to run a product that is right on this GPU, and that may be the fastest."""
    kernels = [each for each in device.kernels if _takes(each, product)]
    for kernel in kernels:
        rivals = (other.tokens for other in kernels if other.family == kernel.family)
        is_too_wide = any(product.batch <= tokens < kernel.tokens for tokens in rivals)
        if is_too_wide or (kernel.family == FEW_ROWS and product.batch > _MOST_FEW_ROWS * product.experts):
            continue
        if not product.routing or kernel.family == FEW_ROWS:
            yield from _with_each_split(device, Plan(product, kernel))
        if product.routing and product.experts <= _MOST_SORTED_EXPERTS:
            yield from _with_each_split(device, Plan(product, kernel, sorts_routes=True))


def _with_each_split(device: Device, whole: Plan) -> Iterator[Plan]:
    # hopper.cu adds splits only in a cluster, and only without experts.
    can_split = whole.kernel.family != HOPPER or (device.limits.has_clusters and not whole.sorts_routes)
    for splits in _SPLITS if can_split else (1,):
        plan = whole._replace(splits=splits)
        shares, cols = plan.shares, plan.split_cols
        resident = device.place(plan.kernel, splits, shares).resident
        if splits > 1 and (cols < _LEAST_SPLIT_COLS or shares > _MOST_SPLIT_WAVES * resident):
            return
        fits_grid = shares <= _MOST_THREAD_BLOCKS and max(plan.grid[1:]) <= _MOST_GRID_ROWS
        # Rounding up may leave the last split without a column.
        if resident and fits_grid and (splits - 1) * cols < plan.product.weights.cols:
            yield plan


def _takes(kernel: Kernel, product: Product) -> bool:
    """There are no kernels for float32, nor in code for a GPU without bf16."""
    rows, cols, _, swizzled = product.weights
    if kernel.family == HOPPER and not (
        swizzled and rows % 2 == 0 and product.experts * rows < _MOST_MAP_ROWS
    ):
        return False
    # Codes are copied 16 bytes at a time, and row-major scales 4 at a time.
    is_aligned = cols % (32 if swizzled else 64) == 0
    is_in_range = (
        cols < _MOST_COLS and 0 < rows * cols < _MOST_WEIGHTS and 0 < product.batch * cols < _MOST_VALUES
    )
    return kernel.values == product.values and is_aligned and is_in_range
