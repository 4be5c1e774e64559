"""Turn a plan into launches."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NamedTuple

from .._format.matrix import ceil_div
from .device import Device
from .plan import HOPPER, SPLIT_STEP, Plan, Product
from .tensor_maps import tensor_map

if TYPE_CHECKING:
    from .._cudaarch import Launch

# These are `Arrays` of problem.cuh, the fields of its `Sizes` after the layout, and `Stack` of routes.cuh.
_ARRAYS, _SIZES, _STACK = struct.Struct("<7Q"), struct.Struct("<8I"), struct.Struct("<4I")
# This is `Routes` of tile.cuh.
_ROUTES = struct.Struct("<2Q")
_GROUP_BYTES, _ROUTE_BYTES, _WORD = 16, 8, 4
_PLAIN_THREAD_BLOCKS_PER_SM = 16
# This is CUDA_ERROR_INVALID_CLUSTER_SIZE.
_INVALID_CLUSTER_SIZE = 912


class Multiplication(NamedTuple):
    launch: Launch
    """It takes a stream and the addresses of out, x, bias, data, scales, global_scale, ids and scratch."""
    scratch_bytes: int
    """The launches write this much memory before they read it, and it may be reused afterwards."""


def prepare(device: Device, plan: Plan) -> Multiplication:
    from .._cudaarch import DriverError

    launch, scratch_bytes = planned = _prepare(device, plan)
    if plan.splits == 1 or not device.limits.has_clusters:
        return planned

    def launch_if_clusters_fit(*arguments: int) -> None:
        try:
            launch(*arguments)
        except DriverError as error:
            # A stream of a green context may have too few multiprocessors in any one GPC.
            if error.status != _INVALID_CLUSTER_SIZE:
                raise
            _prepare(device, plan._replace(splits=1)).launch(*arguments)

    return Multiplication(launch_if_clusters_fit, scratch_bytes)


def _prepare(device: Device, plan: Plan) -> Multiplication:
    product, kernel = plan.product, plan.kernel
    is_cluster = plan.splits > 1 and device.limits.has_clusters
    _, resident, shared_memory = device.place(kernel, plan.splits, plan.shares)
    grid: int | tuple[int, int, int] = plan.grid
    constants = [_sizes(plan), _stack(product)]
    if kernel.family == HOPPER:
        grid = plan.shares if plan.splits > 1 else min(plan.shares, resident)
        constants.pop()
    cluster = {"cluster_dimension": plan.splits} if is_cluster else {}
    multiply = _dependent(device, kernel.name, grid, shared_memory, constants, **cluster)
    if kernel.family == HOPPER:
        return Multiplication(_with_tensor_maps(device, plan, multiply), 0)

    # The scratch memory holds the sorted routes, and then the splits' results.
    sort, routes_bytes = _sorting(device, plan) if plan.sorts_routes else (None, 0)
    add, partials_bytes = _adding(device, plan) if plan.splits > 1 and not is_cluster else (None, 0)
    pack_arrays, pack_routes = _ARRAYS.pack, _ROUTES.pack

    def launch(
        stream: int, out: int, x: int, bias: int, data: int, scales: int, g: int, ids: int, scratch: int
    ) -> None:
        partials = scratch + routes_bytes if add else 0
        if sort:
            sort(stream, scratch, ids)
        arrays = pack_arrays(out, x, bias, data, scales, g, partials)
        multiply(stream, arrays, pack_routes(ids, scratch if sort else 0))
        if add:
            add(stream, out, partials)

    return Multiplication(launch, routes_bytes + partials_bytes)


def prepare_plain_experts(device: Device, product: Product) -> Multiplication:
    """This takes any routed product for which there is no plan."""
    kernel = device.library[f"plain_experts<{product.values}>"]
    threads = kernel.max_threads or 1
    grid = min(
        product.batch * product.weights.rows, device.limits.multiprocessors * _PLAIN_THREAD_BLOCKS_PER_SM
    )
    constants = [product.weights.layout, _stack(product), product.batch]
    launch = kernel.prepare(grid, threads, last_arguments=constants)
    return Multiplication(lambda *arguments: launch(*arguments[:-1]), 0)


def _dependent(
    device: Device,
    name: str,
    grid: int | tuple[int, ...],
    shared_memory: int,
    constants: list[Any],
    **attributes: Any,
) -> Launch:
    """Every product kernel waits for the kernels ahead of it by itself, so it may start before they end."""
    if device.has_dependent_launch:
        attributes["programmatic_stream_serialization"] = 1
    kernel = device.library[name]
    return kernel.prepare(
        grid, kernel.max_threads or 1, shared_memory, last_arguments=constants, **attributes
    )


def _sizes(plan: Plan) -> bytes:
    weights, tiles = plan.product.weights, (plan.batch_tiles, plan.row_tiles, plan.band_tiles)
    return weights.layout + _SIZES.pack(
        plan.product.batch, *weights[:2], plan.splits, plan.split_cols, *tiles
    )


def _stack(product: Product) -> bytes:
    routing = product.routing
    return _STACK.pack(*routing, product.weights.scale_bytes // 16) if routing else bytes(_STACK.size)


def _sorting(device: Device, plan: Plan) -> tuple[Launch, int]:
    product, groups = plan.product, plan.batch_tiles
    bins = (product.routing.experts if product.routing else 0) + 1
    constants = [_stack(product), product.batch, plan.kernel.tokens, groups]
    launch = _dependent(device, "sort_routes", 1, bins * _WORD, constants)
    return launch, groups * _GROUP_BYTES + product.batch * _ROUTE_BYTES


def _adding(device: Device, plan: Plan) -> tuple[Launch, int]:
    name, count = f"add_splits<{plan.product.values}>", plan.product.batch * plan.product.weights.rows
    grid = ceil_div(count, device.library[name].max_threads or 1)
    return _dependent(device, name, grid, 0, [count, plan.splits]), plan.splits * count * _WORD


def _with_tensor_maps(device: Device, plan: Plan, multiply: Launch) -> Launch:
    batch, weights, kernel = plan.product.batch, plan.product.weights, plan.kernel
    # These are a matrix's rows and their bytes, and then those of a box.
    x_sizes = batch, weights.cols * 2, kernel.tokens, SPLIT_STEP
    code_sizes = weights.rows, weights.cols // 2, kernel.rows, SPLIT_STEP // 2
    pack, library = _ARRAYS.pack, device.library

    def launch(stream: int, out: int, x: int, bias: int, data: int, scales: int, g: int, *_: int) -> None:
        arrays = pack(out, x, bias, data, scales, g, 0)
        multiply(stream, arrays, tensor_map(library, x, x_sizes), tensor_map(library, data, code_sizes))

    return launch
