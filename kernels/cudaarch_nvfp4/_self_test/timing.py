"""Measure an operation's GPU time, without Python's overhead and without help from the L2 cache."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch

Input = TypeVar("Input")

_LEAST_CALLS = 8
_MOST_COPIES = 256
_REPLAYS = 9


def copies_to_exceed_cache(nbytes: int) -> int:
    """Return how many inputs of this size to cycle through, so that each has left L2 before its next turn."""
    cache: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(max(2, -(-4 * cache // nbytes)), _MOST_COPIES)


def gpu_microseconds(operation: Callable[[Input], object], inputs: Sequence[Input]) -> float:
    """Time one call, as the median over replays of a CUDA graph that cycles through the inputs."""
    calls = list(inputs) * -(-_LEAST_CALLS // len(inputs))
    for _ in range(2):
        operation(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Results are kept, so that each call writes memory of its own and not the last call's cached lines.
        results = [operation(value) for value in calls]
    marks = [torch.Event("cuda", enable_timing=True) for _ in range(_REPLAYS + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    spans = [start.elapsed_time(end) for start, end in pairwise(marks)]
    return statistics.median(spans) * 1000 / len(results)
