"""FP8 layers among NVFP4 ones. They are multiplied by their scales, and run in the model's type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...._format.matrix import ceil_div
from .keys import FLOAT8S, FLOATS, Keys, weight_key

# The second pair is from ComfyUI's older files.
_SCALE_NAMES = {"weight_scale": "input_scale", "scale_weight": "scale_input"}


@dataclass(eq=False)
class Float8:
    key: str
    shape: torch.Size
    files: Mapping[str, Tensor]
    scale_key: str
    block: tuple[int, int] | None
    """This many rows and columns share a scale. None stands for the whole tensor."""

    def values(self) -> Tensor:
        weight, scale = self.files[self.key].float(), self.files[self.scale_key].float()
        if self.block is None:
            return weight.mul_(scale.reshape(()))
        (rows, cols), (height, width) = self.shape, self.block
        scale = scale.view(ceil_div(rows, height), -1).repeat_interleave(height, dim=0)[:rows]
        return weight.mul_(scale if width == cols else scale.repeat_interleave(width, dim=1)[:, :cols])


def read_all(keys: Keys) -> list[Float8]:
    return [_read(keys, stem, name) for name in _SCALE_NAMES for stem in keys.stems(name)]


def _read(keys: Keys, stem: str, scale_name: str) -> Float8:
    key, scale_key = weight_key(stem), stem + scale_name
    keys.declarations.comfy_layer(stem[:-1])
    keys.take(stem, (key, scale_key), [_SCALE_NAMES[scale_name]])
    weight, scale = keys.headers[key], keys.headers[scale_key]
    is_scalar, declared = scale.shape.numel() == 1, keys.declarations.float8_blocks
    block = None if is_scalar or len(weight.shape) != 2 else _block(weight.shape, scale.shape, declared)
    if weight.dtype not in FLOAT8S or scale.dtype not in FLOATS or not (block or is_scalar):
        raise keys.unknown_format(key, scale_key)
    return Float8(key, weight.shape, keys.files, scale_key, block)


def _block(weight: Sequence[int], scale: Sequence[int], declared: list[list[int]]) -> tuple[int, int] | None:
    """Return the block that each of a matrix's scales covers, or None if their shape does not say."""
    (rows, cols), grid = weight, tuple(scale)
    if grid in ((rows,), (rows, 1)):
        return 1, cols
    for height, width in declared:
        if grid == (ceil_div(rows, height), ceil_div(cols, width)):
            return height, width
    if len(grid) == 2 and grid[0] == rows and cols % grid[1] == 0:
        return 1, cols // grid[1]
    # ModelOpt's blocks are square, and their scales have two dimensions of size 1.
    if len(grid) == 4 and (side := rows // grid[0]) and grid == (rows / side, 1, cols / side, 1):
        return side, side
    return None
