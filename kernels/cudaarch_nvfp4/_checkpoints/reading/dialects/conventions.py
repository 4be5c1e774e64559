"""Settle the nibble order and scale layout of layers with a `weight_scale_2`.

ModelOpt, ComfyUI and LTX-2 use the same keys and types for these, and often the same shapes. A wrong choice
decodes to noise, so what the file does not prove must come from the caller.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...._format import BLOCK, TILE_COLS, TILE_ROWS, Layout
from ...._format.matrix import ceil_div
from ...._tensor import check_format
from .declarations import Declarations

# ModelOpt's padding_strategy="row_col" pads the columns of scales to a multiple of this.
_MODELOPT_PADDING = 16


class Convention(NamedTuple):
    hi_first: bool
    layout: Layout


def layouts_that_fit(data: Sequence[int], scales: Sequence[int]) -> set[Layout]:
    """Take the shapes of one matrix's codes and scales."""
    rows, blocks = data[0], data[1] * 2 // BLOCK
    padded = _round_up(blocks, _MODELOPT_PADDING)
    fitting: set[Layout] = set()
    if data[1] * 2 % BLOCK:
        return fitting
    # ModelOpt's W4A8 has one scale for two blocks.
    if scales[0] == rows and scales[1] in (blocks, padded, blocks / 2):
        fitting.add("linear")
    if scales[0] == _round_up(rows, TILE_ROWS) and scales[1] in (_round_up(blocks, TILE_COLS), padded):
        fitting.add("swizzled")
    return fitting


def _round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def settle(
    declarations: Declarations, fitting: Iterable[set[Layout]], hi_first: bool | None, layout: Layout | None
) -> Convention:
    """`fitting` has the layouts that each layer's shapes allow. The caller's arguments come first."""
    check_format(False if hi_first is None else hi_first, "linear" if layout is None else layout)
    possible = set[Layout](("linear", "swizzled")).intersection(*fitting)
    if not possible or (layout and layout not in possible):
        found = (
            f'those of layout="{min(possible)}"'
            if possible
            else "linear in some layers and swizzled in others"
        )
        raise ValueError(
            f"the shapes of this checkpoint's weight_scale are {found}: check the file and layout="
        )
    if declarations.is_comfy and "swizzled" in possible:
        hi_first, layout = True if hi_first is None else hi_first, layout or "swizzled"
    elif declarations.is_plain_modelopt:
        hi_first = bool(hi_first)
        # Only ModelOpt's export of diffusers models can swizzle, and it does not record that.
        if declarations.is_language_model and "linear" in possible:
            layout = layout or "linear"
    layout = layout or (min(possible) if len(possible) == 1 else None)
    if hi_first is not None and layout is not None:
        return Convention(hi_first, layout)
    questions = {"its nibble order": (hi_first, "hi_first="), "the layout of its scales": (layout, "layout=")}
    unsettled = {what: argument for what, (answer, argument) in questions.items() if answer is None}
    raise ValueError(
        f"this checkpoint does not settle {' or '.join(unsettled)}, and a wrong guess would decode to noise: "
        f'pass {" and ".join(unsettled.values())}. ComfyUI and LTX-2 have hi_first=True, layout="swizzled". '
        'ModelOpt has hi_first=False, layout="linear", or "swizzled" after enable_swizzle_layout'
    )
