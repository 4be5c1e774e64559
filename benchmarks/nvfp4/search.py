"""GPU time and error of quantize_by_search, beside those of quantize."""

from __future__ import annotations

import cudaarch_nvfp4 as nvfp4
import torch
from common import cold_copies, gpu_microseconds, heading, table_row
from torch import Tensor

MODEL_WEIGHTS = 7e9


def measure(rows: int, cols: int, dtype: torch.dtype) -> None:
    weight = torch.randn(rows, cols, dtype=dtype, device="cuda")
    importance = torch.randn(cols, device="cuda").exp()
    copies = cold_copies(weight)
    transposed = [each.t().contiguous().t() for each in copies]

    def weighted(x: Tensor) -> nvfp4.QuantizedTensor:
        return nvfp4.quantize_by_search(x, None, importance)

    for name, call, inputs in [
        ("quantize", nvfp4.quantize, copies),
        ("search", nvfp4.quantize_by_search, copies),
        ("search with importance", weighted, copies),
        ("the same, transposed", weighted, transposed),
    ]:
        time = gpu_microseconds(call, inputs)
        error = (nvfp4.dequantize(call(inputs[0]), torch.float32) - weight).norm() / weight.float().norm()
        case = f"{rows} x {cols} {str(dtype).removeprefix('torch.')}"
        table_row(case, name, time, time / 1000 * MODEL_WEIGHTS / weight.numel(), f"{error:.2%}")


if __name__ == "__main__":
    columns = ("weights", "call", "microseconds", "milliseconds for 7e9 weights", "error")
    heading("GPU time to find the global scale and convert normally distributed weights", *columns)
    measure(14336, 4096, torch.bfloat16)
    measure(4096, 4096, torch.bfloat16)
    measure(4096, 4096, torch.float32)
