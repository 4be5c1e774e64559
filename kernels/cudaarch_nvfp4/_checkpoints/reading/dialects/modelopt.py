"""The keys that ModelOpt writes, and that ComfyUI and LTX-2 use with other conventions."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._format import BLOCK, Layout
from ...._format.layouts import unswizzle
from ...._interop import from_parts
from .conventions import Convention, layouts_that_fit, settle
from .keys import Keys, weight_key
from .source import Matrices, Nvfp4, unpacked

_SCALES, _GLOBAL_SCALE, _INPUT_SCALE = "weight_scale", "weight_scale_2", "input_scale"
_INPUT_FACTORS = "pre_quant_scale"


def read_all(keys: Keys, hi_first: bool | None, layout: Layout | None) -> list[Nvfp4]:
    stems = keys.stems(_GLOBAL_SCALE)
    if not stems:
        return []
    convention = settle(keys.declarations, [_layouts(keys, stem) for stem in stems], hi_first, layout)
    return [_read(keys, stem, convention) for stem in stems]


def _as_stack(stem: str, part: Tensor) -> Tensor:
    """A stack of experts is stored transposed, under the parameter's own name."""
    return part.view(-1, *part.shape[-2:]) if stem.endswith(".") else part.mT


def _matrix_shapes(keys: Keys, stem: str) -> list[torch.Size]:
    shapes = (keys.headers[key].shape for key in (weight_key(stem), stem + _SCALES))
    return [shape[-2:] if stem.endswith(".") else shape[:-3:-1] for shape in shapes]


def _layouts(keys: Keys, stem: str) -> set[Layout]:
    """Check a layer's types and shapes, and return the layouts that they allow."""
    names = weight_key(stem), stem + _SCALES, stem + _GLOBAL_SCALE
    keys.take(stem, names, (_INPUT_SCALE, _INPUT_FACTORS))
    codes, blocks, scale = (keys.headers[key] for key in names)
    has_types = codes.dtype == "U8" and blocks.dtype in ("F8_E4M3", "U8")
    stack, ranks = codes.shape[:-2], (2, 3) if stem.endswith(".") else (3,)
    has_ranks = len(codes.shape) == len(blocks.shape) in ranks and blocks.shape[:-2] == stack
    fitting = layouts_that_fit(*_matrix_shapes(keys, stem)) if has_types and has_ranks else set()
    if not fitting or scale.shape.numel() not in (1, stack.numel()):
        raise keys.unknown_format(*names)
    return fitting


def _read(keys: Keys, stem: str, convention: Convention) -> Nvfp4:
    key, scale_keys = weight_key(stem), (stem + _SCALES, stem + _GLOBAL_SCALE)
    packed, (_, scale_cols) = _matrix_shapes(keys, stem)
    stack, shape = keys.headers[key].shape[:-2], unpacked(packed)
    blocks = shape[1] // BLOCK
    has_wide_blocks = scale_cols < blocks
    # The inputs of W4A8, which has the wide blocks, are FP8. Their scale is of no use for NVFP4.
    keeps_inputs = (
        keys.declarations.comfy_layer(stem[:-1]).get("full_precision_matrix_mult") or has_wide_blocks
    )

    def matrices() -> Matrices:
        parts = (_as_stack(stem, keys.files[each].view(torch.uint8)) for each in (key, scale_keys[0]))
        global_scales = keys.files[scale_keys[1]].flatten().expand(stack.numel())
        input_scale = None if keeps_inputs else keys.input_scale(stem + _INPUT_SCALE, is_inverted=False)
        for data, stored, scale in zip(*parts, global_scales, strict=True):
            scales = unswizzle(stored.contiguous(), shape) if convention.layout == "swizzled" else stored
            scales = scales.repeat_interleave(2, dim=1) if has_wide_blocks else scales[:, :blocks]
            matrix = from_parts(
                data, scales, scale, keys=scale_keys, hi_first=convention.hi_first, layout="linear"
            )
            yield matrix, input_scale

    return Nvfp4(key, stack + shape, matrices, _input_factors(keys, stem + _INPUT_FACTORS, shape[1]))


def _input_factors(keys: Keys, key: str, features: int) -> Tensor | None:
    if key not in keys.files:
        return None
    factors = keys.files[key].float().flatten()
    if len(factors) != features or not factors.isfinite().all():
        raise ValueError(
            f"{key} must hold {features} finite numbers: use an undamaged copy of the checkpoint"
        )
    return factors
