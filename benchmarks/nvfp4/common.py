"""What the NVFP4 benchmarks share."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from cudaarch_nvfp4._self_test import timing
from torch import Tensor


def gpu_microseconds(
    operation: Callable[[timing.Input], object], inputs: Sequence[timing.Input], is_heavy: bool = True
) -> float:
    """Let the GPU rest first, because a measurement right after heavy work or a large free is too slow."""
    torch.cuda.empty_cache()
    time.sleep(0.15 if is_heavy else 0.01)
    return timing.gpu_microseconds(operation, inputs)


def host_microseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Time calls that keep the GPU waiting. They take turns, so that a drifting host affects all alike."""
    rounds, repeats = 25, 500
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def cold_copies(tensor: Tensor, nbytes: int | None = None) -> list[Tensor]:
    """Return enough copies to overflow the L2 cache, for an operation that touches `nbytes` of each."""
    return [tensor.clone() for _ in range(timing.copies_to_exceed_cache(nbytes or tensor.nbytes))]


def mean_and_least(groups: Iterable[Sequence[float]]) -> list[str]:
    return [f"{summary(ratios):.2f}" for ratios in groups for summary in (statistics.geometric_mean, min)]


def table_row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)


def heading(title: str, *columns: str, device: str = "cuda") -> None:
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"\n{title} ({hardware}, torch {torch.__version__})\n")
    table_row(*columns)
    print("|---" * len(columns) + "|")
