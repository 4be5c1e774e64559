"""Run a model repeatably, and compare what it returns."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


@torch.no_grad()
def run(model: Any, inputs: Mapping[str, Any]) -> list[Tensor]:
    torch.manual_seed(0)
    np.random.seed(0)
    # Some models write to their inputs.
    return list(_floats(model(**copy.deepcopy(inputs))))


def _floats(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        if output.is_floating_point() and output.numel():
            yield output
    elif isinstance(output, Mapping | list | tuple):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _floats(each)


def relative_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.detach().double(), expected.detach().double()
    # Masked logits are infinite or nearly so, and would hide every other difference.
    is_masked = (expected.abs() > 1e30) & (found == expected)
    found, expected = found.masked_fill(is_masked, 0), expected.masked_fill(is_masked, 0)
    error = float((found - expected).norm() / expected.norm().clamp(min=1e-30))
    return math.inf if math.isnan(error) else error


def largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(map(relative_error, found, expected)) if len(found) == len(expected) else math.inf


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
