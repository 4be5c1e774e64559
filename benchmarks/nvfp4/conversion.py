"""GPU time of quantize, dequantize and global_scale, beside a plain copy, torchao and comfy-kitchen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
from comfy_kitchen.backends import cuda as comfy
from common import cold_copies, gpu_microseconds, heading, table_row
from torch import Tensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

BF16 = torch.bfloat16
LARGE = [(8192, 4096, BF16), (28672, 8192, BF16)]
OTHERS = [
    *(
        (rows, cols, BF16)
        for rows, cols in [(8160, 4096), (1000, 10944), (100000, 464), (128, 4096), (1, 4096)]
    ),
    (8192, 4096, torch.float16),
    (8192, 4096, torch.float32),
]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def torchao_quantize(x: Tensor, g: Tensor) -> Any:
    # torchao refuses fp16. torch.compile fuses this cast into its kernel.
    wide = x.float() if x.dtype == torch.float16 else x
    return NVFP4Tensor.to_nvfp4(wide, per_tensor_scale=g, is_swizzled_scales=True)


def measure(operation: str, x: Tensor) -> None:
    xs, g, q = cold_copies(x), nvfp4.global_scale(x), nvfp4.quantize(x)
    copy_rate = 2 * x.nbytes / gpu_microseconds(torch.clone, xs)
    moved, comfy_time = x.nbytes + q.data.nbytes + x.numel() // 16, None
    if operation == "quantize":
        peer = compiled(torchao_quantize)
        ours = gpu_microseconds(lambda x: nvfp4.quantize(x, g), xs)
        torchao_time = gpu_microseconds(lambda x: peer(x, g), xs)
        # comfy-kitchen's kernel does not take float32.
        if x.dtype != torch.float32:
            comfy_time = gpu_microseconds(lambda x: comfy.quantize_nvfp4(x, g, pad_16x=len(x) % 16 > 0), xs)
    elif operation == "dequantize":
        qs, peer = [nvfp4.quantize(x) for x in xs], compiled(lambda tensor: tensor.dequantize())
        ours = gpu_microseconds(nvfp4.dequantize, qs)
        torchao_time = gpu_microseconds(peer, [nvfp4.to_torchao(q) for q in qs])
        comfy_time = gpu_microseconds(
            lambda q: comfy.dequantize_nvfp4(q.data, g, q.scales, hi_first=False), qs
        )
    else:
        moved = x.nbytes
        ours = gpu_microseconds(nvfp4.global_scale, xs)
        torchao_time = gpu_microseconds(compiled(lambda x: per_tensor_amax_to_scale(x.abs().max())), xs)
    speedup = min(torchao_time, comfy_time or torchao_time) / ours
    case = f"{x.shape[0]} x {x.shape[1]} {str(x.dtype).removeprefix('torch.')}"
    share = f"{moved / ours / copy_rate:.0%}"
    table_row(operation, case, ours, share, torchao_time, comfy_time or "", f"{speedup:.2f}")


def measure_other_calls(rows: int, cols: int) -> None:
    xs = cold_copies(torch.randn(rows, cols, dtype=BF16, device="cuda"))
    g = nvfp4.global_scale(xs[0])
    shifted = [torch.cat([x[0, :1], x.view(-1)])[1:].view_as(x) for x in xs]
    sparse = [x * (torch.rand(rows, cols // 16, device="cuda") < 0.5).repeat_interleave(16, 1) for x in xs]
    cases: dict[str, tuple[Callable[[Tensor], Any], list[Tensor]]] = {
        "no scale given": (nvfp4.quantize, xs),
        "high nibble first, linear scales": (lambda x: nvfp4.quantize(x, g, True, "linear"), xs),
        "half the blocks zero": (lambda x: nvfp4.quantize(x, g), sparse),
        "misaligned": (lambda x: nvfp4.quantize(x, g), shifted),
        "transposed": (lambda x: nvfp4.quantize(x.t(), g), xs),
    }
    heading(f"Microseconds to quantize {rows} x {cols} bfloat16", "case", "ours")
    for case, (call, inputs) in cases.items():
        table_row(case, gpu_microseconds(call, inputs))


if __name__ == "__main__":
    columns = ("operation", "input", "ours", "of copy bandwidth", "torchao", "comfy-kitchen", "speed-up")
    heading("Microseconds of GPU time", *columns)
    for name, cases in {"quantize": LARGE + OTHERS, "dequantize": LARGE, "global_scale": LARGE}.items():
        for height, width, dtype in cases:
            measure(name, torch.randn(height, width, dtype=dtype, device="cuda"))
    measure_other_calls(8192, 4096)
