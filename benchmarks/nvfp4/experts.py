"""GPU time of routed_linear on real mixtures of experts, beside Humming and bf16 torch._grouped_mm.

Our time includes sorting the routes. The peers get theirs sorted, and torch its tokens gathered, beforehand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import cudaarch_nvfp4 as nvfp4
import humming_peer
import torch
from common import gpu_microseconds, heading, mean_and_least, table_row
from cudaarch_nvfp4._self_test.timing import copies_to_exceed_cache
from shapes import HELD_OUT_MIXTURES, TOKEN_COUNTS, TUNED_MIXTURES, Mixture
from torch import Tensor


def grouped_mm(weights: Tensor, x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
    rows = x.flatten(0, -2)
    gathered = rows[ids.flatten().argsort() // (ids.numel() // len(rows))]
    ends = ids.flatten().bincount(minlength=len(weights)).cumsum(0).int()
    return partial(torch._grouped_mm, gathered, weights.mT, offs=ends)


def measure(
    model: str, mixture: Mixture, rows: int, cols: int, has_own_inputs: bool
) -> Iterator[list[float]]:
    """Yield our speed-ups over the two peers, for each number of tokens."""
    wide = torch.randn(mixture.experts, rows, cols, dtype=torch.bfloat16, device="cuda") * 0.02
    experts = nvfp4.quantize_experts(wide)
    humming = humming_peer.layer_of(list(experts))
    for tokens in TOKEN_COUNTS:
        shape = (tokens, mixture.per_token, cols) if has_own_inputs else (tokens, cols)
        x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        # Each call has random routes of its own, so few of its experts are still in L2.
        count = copies_to_exceed_cache(experts[0].nbytes * tokens * mixture.per_token)
        scores = torch.rand(max(count, 8), tokens, mixture.experts, device="cuda")
        routes = list(scores.topk(mixture.per_token).indices)
        calls = (
            [partial(nvfp4.routed_linear, x, experts, ids) for ids in routes],
            [humming_peer.routed(humming, x, ids) for ids in routes],
            [grouped_mm(wide, x, ids) for ids in routes],
        )
        ours, *peers = (gpu_microseconds(lambda call: call(), each, is_heavy=tokens > 64) for each in calls)
        table_row(model, f"{rows} x {cols}", tokens, ours, *peers)
        yield [each / ours for each in peers]


if __name__ == "__main__":
    heading("Microseconds of GPU time", "model", "an expert", "tokens", "ours", "Humming", "bf16")
    groups = {
        title: [
            list(measure(model, each, *layer)) for model, each in mixtures.items() for layer in each.layers
        ]
        for title, mixtures in {"Tuned shapes": TUNED_MIXTURES, "Held-out shapes": HELD_OUT_MIXTURES}.items()
    }
    for title, layers in groups.items():
        heading(title, "tokens", "over Humming", "least", "over bf16", "least")
        for tokens, *speed_ups in zip(TOKEN_COUNTS, *layers, strict=True):
            table_row(tokens, *mean_and_least(zip(*speed_ups, strict=True)))
