"""Launches every kernel at awkward sizes, for compute-sanitizer.

With --overrun it also reads too far. With --portable it leaves out the Hopper kernel.
"""

import sys
from itertools import product

import cudaarch_nvfp4 as nvfp4
import torch
from cudaarch_nvfp4._operations import launch, matmul
from cudaarch_nvfp4._operations.launch_plans import BFLOAT16
from cudaarch_nvfp4._products.plan import HOPPER
from nvfp4_helpers import DTYPES, FORMATS
from nvfp4_plans import dtype_of, each_launch, run_kernel, sortings_of

if "--portable" in sys.argv:
    matmul.device_at(0).kernels = [each for each in matmul.device_at(0).kernels if each.family != HOPPER]

for dtype, storage_format, offset in product(DTYPES, FORMATS[::3], (0, 1)):
    for rows, cols in [(1, 16), (129, 80), (300, 464), (1101, 1040)]:
        x = torch.randn(offset + rows * cols).to(dtype).cuda()[offset:].view(rows, cols)
        nvfp4.global_scale(x).cpu()
        q = nvfp4.quantize(x, None, *storage_format)
        q.to("cpu"), nvfp4.dequantize(q, dtype).cpu()
        nvfp4.quantize(x.view(cols, rows).t(), None, *storage_format).to("cpu")

for dtype, offset, (rows, cols) in product(DTYPES, (0, 1), [(1, 16), (129, 80)]):
    x = torch.randn(offset + rows * cols).to(dtype).cuda()[offset:].view(rows, cols)
    nvfp4.quantize_by_search(x, None, torch.rand(offset + cols).cuda()[offset:]).to("cpu")
    nvfp4.quantize_by_search(x.view(cols, rows).t()).to("cpu")

# Each shape of each product kernel runs in one of its two types. The sanitizer is slow.
for index, (device, kernel, splits) in enumerate(each_launch()):
    dtype, cols = dtype_of(kernel), (736, 704)[index % 2]
    if dtype != DTYPES[kernel.shared_memory // 1024 % 2]:
        continue
    layout = "linear" if cols % 64 == 0 and kernel.family != HOPPER else "swizzled"
    rows = 194 if kernel.family == HOPPER else 131
    experts = nvfp4.quantize_experts(torch.randn(3, rows, cols).cuda())
    x, bias = (torch.randn(shape).to(dtype).cuda() for shape in ((kernel.tokens + 3, cols), (3, rows)))
    run_kernel(device, kernel, splits, x, experts[2].repack(layout=layout), bias[2]).cpu()
    for sorts_routes in sortings_of(kernel, splits):
        ids = torch.randint(-1, 3, (len(x) if sorts_routes else 5, 2)).cuda()
        run_kernel(device, kernel, splits, x[: len(ids)], experts, bias, ids, sorts_routes).cpu()

# This has more tiles than the GPU has multiprocessors, so a thread block of hopper.cu takes several.
q = nvfp4.quantize(torch.randn(30002, 288).cuda(), 0.01)
nvfp4.linear(torch.randn(200, 288).bfloat16().cuda(), q).cpu()

experts, ids = nvfp4.quantize_experts(torch.randn(3, 5, 48).cuda()), torch.randint(-1, 3, (7, 2)).int().cuda()
for dtype in DTYPES:
    x, bias = (torch.randn(shape).to(dtype).cuda() for shape in ((7, 48), (3, 5)))
    nvfp4.routed_linear(x, experts, ids, bias).cpu()

for dtype, (rows, cols) in product(DTYPES, [(1, 1), (3, 64), (37, 72), (70, 131)]):
    sums, bias = torch.randn(rows, cols + -cols % 64).cuda(), torch.randn(cols).to(dtype).cuda()
    launch.scale_sums(sums, cols, q.global_scale, q.global_scale, bias, dtype).cpu()

if "--overrun" in sys.argv:
    x = torch.zeros(1 << 20, dtype=torch.bfloat16).cuda()
    launch.plans_for(0).global_scale(BFLOAT16, x.numel() + 8)(0, x.data_ptr(), q.global_scale)
    torch.cuda.synchronize()
