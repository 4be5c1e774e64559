"""NVFP4 weights in a checkpoint, whichever tool wrote them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...._operations.functional import dequantize
from ...._tensor import QuantizedTensor
from ...rows import Rows

Matrices = Iterator[tuple[QuantizedTensor, Tensor | None]]


def unpacked(packed: Sequence[int]) -> torch.Size:
    return torch.Size((*packed[:-1], packed[-1] * 2))


@dataclass(eq=False)
class Nvfp4:
    key: str
    shape: torch.Size
    """This is `[N, K]` or `[experts, N, K]`, even if the model holds the weights transposed."""
    matrices: Callable[[], Matrices]
    """This reads all the rows in order, as matrices with their input scales."""
    input_factors: Tensor | None = None
    is_restacked: bool = False
    """Whether a tool split gate and up and joined them again, which need not restore interleaved rows."""

    def rows(self) -> Rows:
        return Rows.join(Rows.of_matrix(*each) for each in self.matrices())

    def values(self) -> Tensor:
        values = torch.cat([dequantize(matrix, torch.float32) for matrix, _ in self.matrices()]).view(
            self.shape
        )
        return values if self.input_factors is None else values.mul_(self.input_factors)
