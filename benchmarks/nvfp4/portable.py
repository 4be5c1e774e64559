"""GPU time of the tiled kernel alone, held to the 100 KB of shared memory of 8.9 and 12.x."""

from __future__ import annotations

from functools import partial

import cudaarch_nvfp4 as nvfp4
import torch
from common import cold_copies, gpu_microseconds, heading, table_row
from cudaarch_nvfp4._format.matrix import Matrix
from cudaarch_nvfp4._operations import matmul
from cudaarch_nvfp4._products import choice
from cudaarch_nvfp4._products.device import Device
from cudaarch_nvfp4._products.plan import TILED, Kernel, Placement, Product

SHARED_MEMORY_PER_SM, RESERVED = 100 << 10, 1 << 10
CASES = {(14336, 4096): (17, 32, 64, 128, 256, 512), (4096, 4096): (64, 128, 256)}


class HeldTo100Kb(Device):
    """Each thread block asks for so much unused shared memory that no more fit than would in 100 KB."""

    def __init__(self, has_clusters: bool) -> None:
        super().__init__(0)
        self.kernels = [each for each in self.kernels if each.family == TILED]
        self.limits, self.has_dependent_launch = self.limits._replace(has_clusters=has_clusters), has_clusters

    def place(self, kernel: Kernel, splits: int, thread_blocks: int) -> Placement:
        slots = SHARED_MEMORY_PER_SM // (kernel.shared_memory + RESERVED)
        thread_blocks = min(thread_blocks, slots * self.limits.multiprocessors)
        while (found := super().place(kernel, splits, thread_blocks)).per_multiprocessor > slots:
            thread_blocks -= 1
        return found


if __name__ == "__main__":
    heading("Microseconds of GPU time", "weights", "rows", "as on 12.x", "as on 8.9")
    devices = [HeldTo100Kb(has_clusters) for has_clusters in (True, False)]
    for shape, row_counts in CASES.items():
        weight = torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02
        quantized = [nvfp4.quantize(each) for each in cold_copies(weight, weight.numel() // 2)]
        for rows in row_counts:
            x = torch.randn(rows, shape[1], dtype=torch.bfloat16, device="cuda")
            product, times = Product("BFloat16", rows, Matrix(*shape, swizzled=True)), []
            for device in devices:
                plan = min(choice.plans(device, product), key=partial(choice.estimate, device))
                run = partial(matmul.run_plan, device, plan, x)
                times.append(gpu_microseconds(run, quantized, is_heavy=True))
            table_row(" x ".join(map(str, shape)), rows, *times)
