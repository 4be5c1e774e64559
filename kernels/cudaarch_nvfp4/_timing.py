"""GPU time of an operation, free of Python's overhead and of the cache."""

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
    """How many inputs of this size to go round, so that each has left L2 when its turn comes again."""
    cache: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(max(2, -(-4 * cache // nbytes)), _MOST_COPIES)


def gpu_microseconds(operation: Callable[[Input], object], inputs: Sequence[Input]) -> float:
    """The time of one call: the median over replays of a CUDA graph that goes round the inputs."""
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
