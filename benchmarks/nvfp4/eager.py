"""Wall time of one conversion from Python on tensors so small that the GPU is always waiting."""

from __future__ import annotations

from collections.abc import Callable

import cudaarch_nvfp4 as nvfp4
import torch
from comfy_kitchen.backends import cuda as comfy
from common import heading, host_microseconds, table_row


@torch.no_grad()
def main() -> None:
    x = torch.randn(128, 4096, dtype=torch.bfloat16, device="cuda")
    g, q = nvfp4.global_scale(x), nvfp4.quantize(x)
    few, many = x[:4], x.repeat(16, 1)
    calls: dict[str, Callable[[], object]] = {
        "quantize(x, g)": lambda: nvfp4.quantize(x, g),
        "quantize(x, 0.01)": lambda: nvfp4.quantize(x, 0.01),
        "quantize(x)": lambda: nvfp4.quantize(x),
        "quantize(x), 4 x 4096": lambda: nvfp4.quantize(few),
        "quantize(x), 2048 x 4096": lambda: nvfp4.quantize(many),
        "dequantize(q)": lambda: nvfp4.dequantize(q),
        "global_scale(x)": lambda: nvfp4.global_scale(x),
        "torch: x.clone()": x.clone,
        "comfy-kitchen: quantize, g given": lambda: comfy.quantize_nvfp4(x, g),
        "comfy-kitchen: dequantize": lambda: comfy.dequantize_nvfp4(q.data, g, q.scales, hi_first=False),
    }
    heading("Microseconds for one eager call", "call", "time")
    for name, microseconds in host_microseconds(calls).items():
        table_row(name, microseconds)


if __name__ == "__main__":
    main()
