"""Run product kernels by name, whichever `linear` would choose."""

import copy

import torch
from cudaarch_nvfp4._operations import launch, matmul
from cudaarch_nvfp4._products.plan import FEW_ROWS, HOPPER, Plan, Product, Routing


def dtype_of(kernel):
    return {"BFloat16": torch.bfloat16, "Float16": torch.float16}[kernel.values]


def each_launch():
    """Yield a device, a kernel and its splits: none, in a cluster, and through memory as on an RTX 4090."""
    device = matmul.device_at(0)
    without_clusters = copy.copy(device)
    without_clusters.limits = device.limits._replace(has_clusters=False)
    for kernel in device.kernels:
        yield device, kernel, 1
        yield device, kernel, 3
        if kernel.family != HOPPER:
            yield without_clusters, kernel, 3


def sortings_of(kernel, splits):
    """Return the values of `sorts_routes` with which a kernel takes experts."""
    if kernel.family == FEW_ROWS:
        return [False, True]
    return [] if kernel.family == HOPPER and splits > 1 else [True]


def run_kernel(device, kernel, splits, x, weights, bias=None, ids=None, sorts_routes=False):
    if ids is None:
        product = Product(
            kernel.values, len(x), launch.matrix_of(weights.shape, weights.hi_first, weights.layout)
        )
    else:
        routing = Routing(len(weights), ids.numel() // len(x), ids.dtype == torch.int64)
        product = Product(
            kernel.values, ids.numel(), launch.matrix_of(weights.shape[1:], False, "swizzled"), routing
        )
    return matmul.run_plan(device, Plan(product, kernel, splits, sorts_routes), x, weights, bias, ids)
