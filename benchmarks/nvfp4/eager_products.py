"""Wall time of one product from Python, on weights so small that the GPU is always waiting."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from functools import partial

import cudaarch_nvfp4 as nvfp4
import humming_peer
import torch
from common import heading, host_microseconds, table_row

SIZE = 2048


@torch.no_grad()
def main() -> None:
    wide = torch.nn.Linear(SIZE, SIZE, bias=False, dtype=torch.bfloat16, device="cuda")
    narrow, x = nvfp4.Linear.from_linear(wide), torch.randn(4096, SIZE, dtype=torch.bfloat16, device="cuda")
    q, humming = narrow.quantized, humming_peer.layer_of([narrow.quantized])
    calls: dict[str, Callable[[], object]] = {}
    for rows in (1, 128):
        calls[f"linear, {rows} rows"] = partial(nvfp4.linear, x[:rows], q)
        calls[f"nvfp4.Linear, {rows} rows"] = partial(narrow, x[:rows])
        calls[f"torch: nn.Linear, {rows} rows"] = partial(wide, x[:rows])
        calls[f"Humming, {rows} rows"] = partial(humming_peer.dense(humming, x[:rows]), humming)
    experts = nvfp4.quantize_experts(wide.weight.view(16, -1, SIZE))
    for tokens in (1, 256):
        ids = torch.rand(tokens, len(experts), device="cuda").topk(4).indices
        calls[f"routed_linear, {tokens} tokens"] = partial(nvfp4.routed_linear, x[:tokens], experts, ids)
    heading("Microseconds for one eager call", "call", "time")
    for name, microseconds in host_microseconds(calls).items():
        table_row(name, microseconds)
    firsts = [timeit.timeit(partial(nvfp4.linear, x[:rows], q), number=1) for rows in range(150, 2000, 37)]
    table_row("linear, the first call with a new number of rows", statistics.median(firsts) * 1e6)


if __name__ == "__main__":
    main()
