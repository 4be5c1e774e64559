"""GPU time of linear on real models' layers, beside Humming and bf16 F.linear."""

from __future__ import annotations

import argparse
import copy
from typing import NamedTuple

import cudaarch_nvfp4 as nvfp4
import humming_peer
import torch
from common import cold_copies, gpu_microseconds, heading, mean_and_least, table_row
from cudaarch_nvfp4._self_test.timing import copies_to_exceed_cache
from shapes import HELD_OUT, ROW_COUNTS, TUNED
from torch import Tensor
from torch.nn import functional

# These are what an H100 reaches in a large copy and in a large bf16 product.
BYTES_PER_MICROSECOND, OPERATIONS_PER_MICROSECOND = 2.9e6, 800e6
LARGE_WEIGHTS = 50e6


class Result(NamedTuple):
    shape: tuple[int, int]
    rows: int
    ours: float
    humming: float
    bf16: float

    @property
    def share_of_limit(self) -> float:
        weights = self.shape[0] * self.shape[1]
        reading = weights * 4.5 / 8 / BYTES_PER_MICROSECOND
        return max(reading, 2 * weights * self.rows / OPERATIONS_PER_MICROSECOND) / self.ours


class Layer:
    """One shape's weights in each form, with enough copies to overflow the L2 cache."""

    def __init__(self, shape: tuple[int, int]) -> None:
        weight = torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02
        self.shape, self.wide = shape, cold_copies(weight)
        count = copies_to_exceed_cache(nvfp4.quantize(weight).nbytes)
        self.quantized = [nvfp4.quantize(weight) for _ in range(count)]
        first = humming_peer.layer_of(self.quantized[:1])
        self.humming = [copy.deepcopy(first) for _ in range(count)]

    def measure(self, rows: int, between: Tensor | None) -> Result:
        x = torch.randn(rows, self.shape[1], dtype=torch.bfloat16, device="cuda")
        products = [
            (lambda q: nvfp4.linear(x, q), self.quantized),
            (humming_peer.dense(self.humming[0], x), self.humming),
            (lambda weight: functional.linear(x, weight), self.wide),
        ]
        if between is not None:
            products = [
                (lambda each, run=run: (between.neg_(), run(each)), inputs) for run, inputs in products
            ]
        return Result(self.shape, rows, *(gpu_microseconds(*each, is_heavy=rows > 128) for each in products))


def summarize(title: str, results: list[Result]) -> None:
    heading(title, "rows", "over Humming", "least", "over bf16", "least", "share of the limit, large weights")
    for rows in sorted({each.rows for each in results}):
        group = [each for each in results if each.rows == rows]
        ratios = [[each.humming / each.ours for each in group], [each.bf16 / each.ours for each in group]]
        shares = [each.share_of_limit for each in group if each.shape[0] * each.shape[1] >= LARGE_WEIGHTS]
        table_row(rows, *mean_and_least(ratios), f"{min(shares):.0%} to {max(shares):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS)
    parser.add_argument("--apart", action="store_true", help="run a small torch kernel before each product")
    options = parser.parse_args()
    small = torch.ones(4096, device="cuda") if options.apart else None
    heading("Microseconds of GPU time", "model", "weights", "rows", "ours", "Humming", "bf16")
    groups: dict[str, list[Result]] = {"Tuned shapes": [], "Held-out shapes": []}
    for results, models in zip(groups.values(), (TUNED, HELD_OUT), strict=True):
        for model, shapes in models.items():
            for layer in map(Layer, shapes):
                for rows in options.rows:
                    results.append(layer.measure(rows, small))
                    table_row(model, " x ".join(map(str, layer.shape)), *results[-1][1:])
    for title, results in groups.items():
        summarize(title, results)
