"""Describe a quantized matrix to the kernels. Nothing here needs torch."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from . import BLOCK, TILE_COLS, scales_shape

_LAYOUT = struct.Struct("<5Q2?6x")


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


class Matrix(NamedTuple):
    """The shape and format of quantized values. `cols` counts values."""

    rows: int
    cols: int
    hi_first: bool = False
    swizzled: bool = False

    @property
    def blocks(self) -> int:
        return self.rows * self.cols // BLOCK

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.cols, BLOCK * TILE_COLS)

    @property
    def scale_bytes(self) -> int:
        return math.prod(scales_shape((self.rows, self.cols), "swizzled" if self.swizzled else "linear"))

    @property
    def layout(self) -> bytes:
        """This is the struct `Layout` of layout.cuh."""
        across = self.cols // BLOCK
        reciprocal = ((1 << 64) - 1) // across if across else 0
        sizes = self.rows, across, self.blocks, self.tiles_across, reciprocal
        return _LAYOUT.pack(*sizes, self.hi_first, self.swizzled)
