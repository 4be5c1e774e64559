"""Turn a plan into launches."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NamedTuple

from .._format.matrix import ceil_div
from .device import INVALID_CLUSTER_SIZE, Device
from .plan import HOPPER, Plan, Product
from .tensor_maps import MapSizes, tensor_map

if TYPE_CHECKING:
    from .._cudaarch import Launch

# These are `Arrays` of problem.cuh, the fields of its `Sizes` after the layout, and `Stack` of routes.cuh.
_ARRAYS, _SIZES, _STACK = struct.Struct("<7Q"), struct.Struct("<8I"), struct.Struct("<4I")
# This is `Routes` of tile.cuh.
_ROUTES = struct.Struct("<2Q")
# These are the sizes of `Group` and `Route` in routes.cuh.
_GROUP_BYTES, _ROUTE_BYTES = 16, 8
_WORD, _VECTOR_BYTES, _LINE_BYTES = 4, 16, 128
_GATHERED_PER_THREAD = 4
_PLAIN_THREAD_BLOCKS_PER_SM = 16


class Multiplication(NamedTuple):
    launch: Launch
    """It takes a stream and the addresses of out, x, bias, data, scales, global_scale, ids and scratch."""
    scratch_bytes: int
    """The launches write this much memory before they read it, and it may be reused afterwards."""


def prepare(device: Device, plan: Plan) -> Multiplication:
    from .._cudaarch import DriverError

    launch, scratch_bytes = planned = _prepare(device, plan)
    if not _is_cluster(device, plan):
        return planned

    def launch_if_clusters_fit(*arguments: int) -> None:
        try:
            launch(*arguments)
        except DriverError as error:
            # A stream of a green context may have too few multiprocessors in any one GPC.
            if error.status != INVALID_CLUSTER_SIZE:
                raise
            _prepare(device, plan._replace(splits=1)).launch(*arguments)

    return Multiplication(launch_if_clusters_fit, scratch_bytes)


def _is_cluster(device: Device, plan: Plan) -> bool:
    return plan.splits > 1 and device.limits.has_clusters


def _prepare(device: Device, plan: Plan) -> Multiplication:
    product, kernel, is_hopper = plan.product, plan.kernel, plan.kernel.family == HOPPER
    is_cluster = _is_cluster(device, plan)
    _, resident, shared_memory = device.place(kernel, plan.splits, plan.shares)
    # A thread block of hopper.cu takes one tile after another, unless it has to add up splits.
    grid = (plan.shares if is_cluster else min(plan.shares, resident),) if is_hopper else plan.grid
    cluster = {"cluster_dimension": plan.splits} if is_cluster else {}
    multiply = _dependent(
        device, kernel.name, grid, shared_memory, [_sizes(plan), _stack(product)], **cluster
    )

    # The scratch memory holds the sorted routes, and then either the gathered tokens or the splits' results.
    sort, routes_bytes = _sorting(device, plan) if plan.sorts_routes else (None, 0)
    gather, tokens_bytes = _gathering(device, plan) if plan.gathers_tokens else (None, 0)
    add, partials_bytes = _adding(device, plan) if plan.splits > 1 and not is_cluster else (None, 0)
    pack_arrays, pack_routes, library = _ARRAYS.pack, _ROUTES.pack, device.library
    groups_bytes, (x_sizes, code_sizes) = plan.batch_tiles * _GROUP_BYTES, _map_sizes(plan)

    def launch(
        stream: int, out: int, x: int, bias: int, data: int, scales: int, g: int, ids: int, scratch: int
    ) -> None:
        after_routes = scratch + routes_bytes
        if sort:
            sort(stream, scratch, ids)
        if gather:
            gather(stream, after_routes, x, scratch + groups_bytes)
            x = after_routes
        arrays = pack_arrays(out, x, bias, data, scales, g, after_routes if add else 0)
        routes = pack_routes(ids, scratch if sort else 0)
        if is_hopper:
            multiply(
                stream, arrays, routes, tensor_map(library, x, x_sizes), tensor_map(library, data, code_sizes)
            )
        else:
            multiply(stream, arrays, routes)
        if add:
            add(stream, out, after_routes)

    return Multiplication(launch, routes_bytes + tokens_bytes + partials_bytes)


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


def _map_sizes(plan: Plan) -> tuple[MapSizes, MapSizes]:
    """Return those of x and of the codes. A box is half a stage of x, and a whole stage of codes."""
    (_, batch, weights, _), kernel = plan.product, plan.kernel
    x = batch, weights.cols * 2, kernel.tokens, kernel.stage_cols
    return x, (plan.product.experts * weights.rows, weights.cols // 2, kernel.rows, kernel.stage_cols // 2)


def _sorting(device: Device, plan: Plan) -> tuple[Launch, int]:
    product, groups = plan.product, plan.batch_tiles
    constants = [_stack(product), product.batch, plan.kernel.tokens, groups]
    launch = _dependent(device, "sort_routes", 1, (product.experts + 1) * _WORD, constants)
    return launch, ceil_div(groups * _GROUP_BYTES + product.batch * _ROUTE_BYTES, _LINE_BYTES) * _LINE_BYTES


def _gathering(device: Device, plan: Plan) -> tuple[Launch, int]:
    name, row_vectors = (
        f"gather_tokens<{_GATHERED_PER_THREAD}>",
        plan.product.weights.cols * 2 // _VECTOR_BYTES,
    )
    vectors = plan.product.batch * row_vectors
    grid = ceil_div(vectors, _GATHERED_PER_THREAD * (device.library[name].max_threads or 1))
    return _dependent(device, name, grid, 0, [vectors, row_vectors]), vectors * _VECTOR_BYTES


def _adding(device: Device, plan: Plan) -> tuple[Launch, int]:
    name, batch, rows = f"add_splits<{plan.product.values}>", plan.product.batch, plan.product.weights.rows
    vectors = batch * ceil_div(rows * _WORD, _VECTOR_BYTES)
    grid = ceil_div(vectors, device.library[name].max_threads or 1)
    return _dependent(
        device, name, grid, 0, [batch, rows, plan.splits]
    ), plan.splits * vectors * _VECTOR_BYTES
