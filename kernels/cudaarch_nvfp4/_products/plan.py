"""Describe a product, the kernels that can compute it, and one way to run it."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._format import TILE_ROWS
from .._format.matrix import Matrix, ceil_div

# Each name is that of a kernel template and of its file in csrc/products.
FEW_ROWS, TILED, HOPPER = "few_rows", "tiled", "hopper"
_NAME = re.compile(r"(\w+)<(\w+), \w+<([\d, ]+)>, (\d+)>")
# Every kernel's stage divides this many columns, or can stop at such a boundary.
_SPLIT_STEP = 128
_BAND_TOKENS = 1024


class Kernel(NamedTuple):
    """One instantiation. Its name has the arguments of its shape's template, which explains them."""

    name: str
    family: str
    values: str
    """The name of its type in floats.cuh."""
    shape: tuple[int, ...]
    shared_memory: int
    threads: int

    @classmethod
    def parse(cls, name: str, threads: int) -> Kernel | None:
        """Return None for a kernel of the library that is not one of these."""
        if not (found := _NAME.fullmatch(name)):
            return None
        return cls(name, found[1], found[2], tuple(map(int, found[3].split(","))), int(found[4]), threads)

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def tokens(self) -> int:
        return self.shape[1]

    @property
    def stages(self) -> int:
        return self.shape[-2]

    @property
    def stage_cols(self) -> int:
        """The columns that a thread block takes in one turn of its main loop."""
        return {FEW_ROWS: 128 * self.shape[2], TILED: 64 * self.shape[2], HOPPER: 128}[self.family]

    @property
    def warps(self) -> int:
        """The warps that multiply, which leaves out the producers of hopper.cu."""
        return self.rows // 16 if self.family == HOPPER else self.threads // 32


class Placement(NamedTuple):
    per_multiprocessor: int
    resident: int
    """The thread blocks that fit the GPU at once. Clusters leave gaps, as each must be within one GPC."""
    shared_memory: int


class Routing(NamedTuple):
    experts: int
    routes_per_token: int
    """How many adjacent routes share a row of x."""
    has_wide_ids: bool


class Product(NamedTuple):
    values: str
    batch: int
    """The rows of the result: tokens, or with experts, routes."""
    weights: Matrix
    """With experts, this is one of them."""
    routing: Routing | None = None

    @property
    def experts(self) -> int:
        return self.routing.experts if self.routing else 1


class Plan(NamedTuple):
    product: Product
    kernel: Kernel
    splits: int = 1
    """How many thread blocks share the columns of each tile."""
    sorts_routes: bool = False
    """Without sorting, each route has a tile, and all but one of those that share an expert stay empty."""

    @property
    def gathers_tokens(self) -> bool:
        return self.sorts_routes and self.kernel.family == HOPPER

    @property
    def split_cols(self) -> int:
        return ceil_div(self.product.weights.cols, self.splits * _SPLIT_STEP) * _SPLIT_STEP

    @property
    def row_tiles(self) -> int:
        # few_rows.cu spreads each tile's rows over a whole tile of swizzled scales.
        step = TILE_ROWS if self.kernel.family == FEW_ROWS else self.kernel.rows
        return ceil_div(self.product.weights.rows, step) * step // self.kernel.rows

    @property
    def batch_tiles(self) -> int:
        """With sorted routes this is the most that any ids can need."""
        batch, routing, tokens = self.product.batch, self.product.routing, self.kernel.tokens
        if not routing:
            return ceil_div(batch, tokens)
        # Routes to no expert form groups too, and each expert's last group may hold just one route.
        partial = min(routing.experts + 1, batch) if self.sorts_routes else batch
        return partial + (batch - partial) // tokens

    @property
    def shares(self) -> int:
        return self.batch_tiles * self.row_tiles * self.splits

    @property
    def band_tiles(self) -> int:
        """See `Sizes` in problem.cuh. Only tiled.cu gains from bands of groups of routes."""
        if self.product.routing and self.kernel.family != TILED:
            return 1
        return ceil_div(self.batch_tiles, ceil_div(self.batch_tiles * self.kernel.tokens, _BAND_TOKENS))

    @property
    def grid(self) -> tuple[int, int, int]:
        """This is the grid that tile.cuh expects."""
        return self.band_tiles * self.splits, self.row_tiles, ceil_div(self.batch_tiles, self.band_tiles)
