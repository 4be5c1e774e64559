"""GPU time of linear, beside bf16 F.linear, torch's int4 kernel, and dequantizing for cuBLAS."""

from __future__ import annotations

import cudaarch_nvfp4 as nvfp4
import torch
from common import cold_copies, gpu_microseconds, heading, table_row
from torch import Tensor
from torch.nn import functional

# Long products come last: they drive the GPU to its power limit, which slows whatever follows.
CASES = [
    ((4096, 4096), (1, 8, 16, 64, 256)),
    ((14336, 4096), (1, 8, 16, 17, 32, 64, 128, 129, 256)),
    ((4096, 14336), (1, 16)),
    ((13824, 5120), (1, 16)),
    ((18944, 3584), (1, 16)),
    ((1024, 4096), (1, 16, 128)),
    ((50304, 768), (1, 16, 96)),
    ((16384, 128), (32,)),
    ((256, 16384), (128,)),
    ((28672, 8192), (1, 8, 16, 64, 256)),
    ((4096, 4096), (4096,)),
    ((14336, 4096), (1024, 4096, 8192)),
    ((28672, 8192), (4096,)),
]
INT4_GROUP = 128
INT4_MOST_ROWS = 256


def int4_weights(n: int, k: int) -> list[tuple[Tensor, Tensor]]:
    """Random weights in the form of torch's weight-only kernel: 4.25 bits a value."""
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales_and_zeros = torch.randn(k // INT4_GROUP, n, 2, dtype=torch.bfloat16, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return [(copy, scales_and_zeros.clone()) for copy in cold_copies(packed)]


def measure(
    x: Tensor, wide: list[Tensor], qs: list[nvfp4.QuantizedTensor], int4: list[tuple[Tensor, Tensor]]
) -> None:
    ours = gpu_microseconds(lambda q: nvfp4.linear(x, q), qs)
    bf16 = gpu_microseconds(lambda weight: functional.linear(x, weight), wide)
    unfused = gpu_microseconds(lambda q: functional.linear(x, nvfp4.dequantize(q)), qs)
    peer: float | str = ""
    if len(x) <= INT4_MOST_ROWS:
        peer = gpu_microseconds(lambda w: torch._weight_int4pack_mm(x, w[0], INT4_GROUP, w[1]), int4)
    table_row(" x ".join(map(str, wide[0].shape)), len(x), ours, bf16, peer, unfused, f"{bf16 / ours:.2f}")


if __name__ == "__main__":
    columns = ("weights", "rows", "ours", "bf16", "torch int4", "dequantize + cuBLAS", "speed-up over bf16")
    heading("Microseconds of GPU time", *columns)
    for (n, k), row_counts in CASES:
        weight = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * 0.02
        quantized = [nvfp4.quantize(copy) for copy in cold_copies(weight, weight.numel() // 2)]
        weights = cold_copies(weight), quantized, int4_weights(n, k)
        for rows in row_counts:
            measure(torch.randn(rows, k, dtype=torch.bfloat16, device="cuda"), *weights)
