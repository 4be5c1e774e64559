"""NVFP4 in plain torch. This is the CPU implementation, and the kernels must match it bit for bit.

It runs on any device and checks no arguments. Every step is one float32 operation, rounded to nearest even.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ._experts import QuantizedExperts
from ._format import BLOCK, E2M1_MAX, E4M3_MAX, E4M3_NAN, Layout, data_shape, scales_shape
from ._format.layouts import swizzle, unswizzle
from ._tensor import QuantizedTensor

_FLOAT32 = torch.finfo(torch.float32)
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The search's global scale is this multiple of `global_scale`, which leaves room for larger block scales.
SEARCH_HEADROOM = 1.75
# The search tries the scale bytes from this far below that of `quantize` to this far above it.
SEARCH_BELOW, SEARCH_ABOVE = 2, 7
# With importance it goes further down, since clipping the large values of unimportant columns often pays.
WEIGHTED_SEARCH_BELOW = 12
# Each column's weight is its share of the largest importance in its block, plus this.
SEARCH_DAMPING = 2.0**-12
_E4M3_MAX_BYTE = E4M3_NAN - 1


class _Search(NamedTuple):
    weights: Tensor
    """What each column's squared error is multiplied by, as `[K / 16, 16]`."""
    offsets: list[int]
    """What is added to the scale byte of `quantize` to give each candidate. Ties go to the earlier one."""


def _pieces(length: int, like: Tensor, values_each: int = BLOCK) -> list[slice]:
    """Split the work, so that temporary tensors stay small and, on a CPU, fit its cache."""
    step = (1 << 18 if like.is_cpu else 1 << 24) // values_each
    return [slice(start, start + step) for start in range(0, length, step)]


def _divide(dividend: Tensor, divisor: float) -> Tensor:
    # On CUDA, torch turns division by a Python number into a product with its reciprocal.
    return dividend / dividend.new_full((), divisor)


def encode_e2m1(values: Tensor) -> Tensor:
    """Round each float32 to the nearest code, with ties to even. Large values saturate. Signs are kept."""
    size = values.abs().clamp_(max=E2M1_MAX)
    # Values lie 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    code = torch.minimum((size * 2).round_(), size.round().add_(2))
    code = torch.minimum(code, (size * 0.5).round_().add_(4))
    return code.to(torch.uint8).add_(values.signbit().view(torch.uint8), alpha=8)


def global_scale(x: Tensor) -> Tensor:
    """Return the largest finite magnitude / 2688, but at least the smallest normal float32."""
    values = x.detach().reshape(-1)
    amax = values.new_zeros((), dtype=torch.float32)
    for piece in _pieces(len(values), x, 1):
        amax = torch.maximum(amax, values[piece].float().abs().nan_to_num_(nan=0.0, posinf=0.0).max())
    return _divide(amax, E2M1_MAX * E4M3_MAX).clamp_(min=_FLOAT32.tiny)


def _factor(step: Tensor) -> Tensor:
    return torch.where(step == 0, 0.0, step.reciprocal().clamp_(max=_FLOAT32.max))


def _quantize(
    x: Tensor, scale: Tensor, hi_first: bool, layout: Layout, search: _Search | None
) -> QuantizedTensor:
    blocks = x.detach().reshape(x.numel() // BLOCK, BLOCK)
    data = blocks.new_empty(data_shape(x.shape), dtype=torch.uint8)
    scales = blocks.new_empty(scales_shape(x.shape, "linear"), dtype=torch.float8_e4m3fn)
    block_data, block_scales = (
        data.view(len(blocks), BLOCK // 2),
        scales.view(len(blocks), 1).view(torch.uint8),
    )
    usable = (scale >= _FLOAT32.tiny) & (scale <= _FLOAT32.max)
    g = torch.where(usable, scale.detach(), 1.0)
    largest_encodable = usable.float() * _FLOAT32.max
    for piece in _pieces(len(blocks), x):
        values = blocks[piece].float()
        amax = values.abs().amax(dim=1, keepdim=True)
        encodable = amax <= largest_encodable
        block_scale = (_divide(amax, E2M1_MAX) / g).clamp_(max=E4M3_MAX).to(torch.float8_e4m3fn)
        if search is not None:
            cols = torch.arange(piece.start, piece.start + len(values), device=x.device) % len(search.weights)
            block_scale = _best_scales(values, amax, block_scale, g, search.weights[cols], search.offsets)
        codes = encode_e2m1(values * _factor(g * block_scale.float())).mul_(encodable)
        even, odd = codes[:, 0::2], codes[:, 1::2]
        block_data[piece] = odd.add(even, alpha=16) if hi_first else even.add(odd, alpha=16)
        block_scales[piece] = torch.where(encodable, block_scale.view(torch.uint8), E4M3_NAN)
    scales = swizzle(scales) if layout == "swizzled" else scales
    return QuantizedTensor(data, scales, scale, hi_first=hi_first, layout=layout)


def quantize(
    x: Tensor, scale: Tensor, hi_first: bool = False, layout: Layout = "swizzled"
) -> QuantizedTensor:
    """Convert `x` to NVFP4, with `scale` as the global scale."""
    return _quantize(x, scale, hi_first, layout, None)


def _inverse(magnitude: Tensor) -> Tensor:
    return magnitude.clamp(min=_FLOAT32.tiny).reciprocal_()


def _round_to_e2m1_(sizes: Tensor) -> Tensor:
    """Replace each magnitude by the value of its code, in fewer passes than encoding and decoding take."""
    sizes.clamp_(max=E2M1_MAX)
    power = (sizes.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1.0)
    # Around 2^22 times a power of two, float32 values lie half of that power apart, as those of E2M1 do.
    return sizes.add_(power, alpha=2.0**22).sub_(power, alpha=2.0**22)


def _sum_by_halves_(terms: Tensor) -> Tensor:
    """Add the rows in a fixed order, which `torch.sum` does not promise."""
    while (half := len(terms) // 2) > 0:
        terms = terms[:half].add_(terms[half:])
    return terms[0]


def _best_scales(
    values: Tensor, amax: Tensor, plain: Tensor, g: Tensor, weights: Tensor, offsets: list[int]
) -> Tensor:
    """Return each block's scale with the least weighted squared error."""
    # With a block in each column, every pass runs along contiguous memory.
    sizes, weights = values.t().abs().contiguous(), weights.t().contiguous()
    first = plain.view(torch.uint8).view(-1).short()
    candidates = torch.stack([first + each for each in offsets]).clamp_(0, _E4M3_MAX_BYTE).to(torch.uint8)
    steps = g * candidates.view(torch.float8_e4m3fn).float()
    # Errors are measured against the block's maximum, so that their squares neither overflow nor vanish.
    unit = _inverse(amax.view(-1))
    relative_sizes, errors = sizes * unit, torch.empty_like(steps)
    for factor, relative_step, error in zip(_factor(steps), steps * unit, errors, strict=True):
        misses = _round_to_e2m1_(sizes * factor).mul_(relative_step).sub_(relative_sizes)
        error.copy_(_sum_by_halves_(misses.mul_(misses).mul_(weights)))
    best = errors.nan_to_num_(nan=torch.inf, posinf=torch.inf).min(dim=0, keepdim=True).indices
    return candidates.gather(0, best).view(-1, 1).view(torch.float8_e4m3fn)


def quantize_by_search(x: Tensor, scale: Tensor, importance: Tensor | None = None) -> QuantizedTensor:
    """Convert `x` as `quantize` does, but give each block the nearby scale with the least error."""
    given = scale.new_ones(x.shape[-1]) if importance is None else importance.detach()
    # NaN and infinity come from inputs that overflowed, so both count as the largest importance.
    finite = given.nan_to_num(nan=_FLOAT32.max).clamp_(min=0.0).view(x.shape[-1] // BLOCK, BLOCK)
    weights = (finite * _inverse(finite.amax(dim=1, keepdim=True))).add_(SEARCH_DAMPING)
    below = SEARCH_BELOW if importance is None else WEIGHTED_SEARCH_BELOW
    offsets = [0, *range(-below, 0), *range(1, SEARCH_ABOVE + 1)]
    return _quantize(x, scale, False, "swizzled", _Search(weights, offsets))


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return the values of `q`, rounded to `dtype` and clamped to its finite range."""
    count = q.data.numel() * 2 // BLOCK
    scales = unswizzle(q.scales, q.shape) if q.layout == "swizzled" else q.scales
    block_data, block_scales = q.data.view(count, BLOCK // 2), scales.view(count, 1)
    values = q.global_scale.new_tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    high_and_low = torch.cartesian_prod(values, values)
    byte_values = high_and_low if q.hi_first else high_and_low.flip(1)
    # Looking up both floats of a byte as one int64 is much faster than looking up each.
    table = byte_values.contiguous().view(torch.int64).view(256)
    largest = torch.finfo(dtype).max
    out = q.data.new_empty(q.shape, dtype=dtype)
    for piece in _pieces(count, out):
        decoded = table.index_select(0, block_data[piece].int().view(-1)).view(torch.float32).view(-1, BLOCK)
        step = q.global_scale.detach() * block_scales[piece].float()
        out.view(count, BLOCK)[piece] = decoded.mul_(step).clamp_(-largest, largest)
    return out


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """Apply torch's linear layer to the dequantized weights."""
    return torch.nn.functional.linear(x, dequantize(q, x.dtype), bias)


def routed_linear(x: Tensor, experts: QuantizedExperts, ids: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `linear` with each expert that `ids` names. An id outside the stack gives zeros."""
    inputs = x if x.ndim > ids.ndim else x.unsqueeze(-2).expand(*ids.shape, -1)
    out = x.new_zeros((*ids.shape, experts.shape[1]))
    for index in sorted(set(ids.flatten().tolist()).intersection(range(len(experts)))):
        routes = ids == index
        out[routes] = linear(inputs[routes], experts[index], None if bias is None else bias[index])
    return out


def scale_sums(
    sums: Tensor, cols: int, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Apply two global scales and the bias to the first `cols` columns of float32 sums."""
    both = scale_a * scale_b
    # If the product of the scales is out of range, both are on the same side of 1. Applying them in turn
    # then overflows or underflows only where the result does.
    in_range = (both >= _FLOAT32.tiny) & (both <= _FLOAT32.max)
    out = (sums[..., :cols] * torch.where(in_range, both, scale_a)).mul_(torch.where(in_range, 1.0, scale_b))
    return (out if bias is None else out.add_(bias)).to(dtype)


def scaled_mm(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sum the products of two tensors under their block scales, then apply the global scales."""
    one = a.global_scale.new_ones(())
    left, right = (dequantize(replace(q, global_scale=one), torch.float32) for q in (a, b))
    with torch.autocast(one.device.type, enabled=False):
        sums = torch.nn.functional.linear(left, right)
    return scale_sums(sums, len(right), a.global_scale, b.global_scale, bias, dtype)
