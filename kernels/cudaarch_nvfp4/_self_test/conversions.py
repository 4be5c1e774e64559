"""Compare the conversion kernels with the reference, bit for bit."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from .. import dequantize, quantize
from .._checks import FLOATS
from .._operations import launch
from .._operations.search import quantize_by_search
from .._tensor import QuantizedTensor
from . import FORMATS, Outcome


def _hard_values(dtype: torch.dtype) -> Tensor:
    """Return every 16-bit pattern, both in order and shuffled, then exact ties and ordinary values."""
    patterns = (
        torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16 if dtype == torch.float32 else dtype)
    )
    ties = torch.randint(-24, 25, patterns.shape) / 4
    parts = [patterns, patterns[torch.randperm(len(patterns))], ties, torch.randn(patterns.shape)]
    return torch.cat([part.to(dtype) for part in parts])[: 3000 * 80].view(3000, 80)


def _same(actual: Tensor, expected: Tensor) -> bool:
    """Compare bit for bit, except that any NaN equals any other."""
    actual, expected = (
        torch.where(t.isnan(), 0.1, t).view(torch.int32) for t in (actual.cpu().float(), expected.float())
    )
    return torch.equal(actual, expected)


def _parts(actual: QuantizedTensor, expected: QuantizedTensor) -> dict[str, tuple[Tensor, Tensor]]:
    return {
        "the global scale": (actual.global_scale, expected.global_scale),
        "the block scales": (actual.scales, expected.scales),
        "the codes": (actual.data, expected.data),
    }


def check_instructions() -> Outcome:
    from .._cudaarch import supports

    device = torch.cuda.current_device()
    if launch.converts_in_hardware():
        return True, "in hardware"
    if supports("fp4", device=device):
        return False, "in software, although this GPU has the instruction: rebuild, naming this GPU"
    return True, "in software (this GPU has no FP4 instruction)"


def check_equality() -> Outcome:
    compared = 0
    for dtype, (hi_first, layout), given in product(FLOATS, FORMATS, (None, 1.0, 0.003)):
        x = _hard_values(dtype)
        actual, expected = (quantize(values, given, hi_first, layout) for values in (x.cuda(), x))
        pairs = {
            **_parts(actual, expected),
            "dequantized values": (dequantize(expected.to("cuda"), dtype), dequantize(expected, dtype)),
        }
        for name, pair in pairs.items():
            if not _same(*pair):
                return (
                    False,
                    f"{name} differ for {dtype}, {layout}, hi_first={hi_first}, global_scale={given}",
                )
        compared += x.numel()
    return True, f"quantize and dequantize are bit-identical on {compared:,} values"


def check_search() -> Outcome:
    compared = 0
    for dtype, given, is_weighted in product(FLOATS, (None, 0.003), (False, True)):
        x = _hard_values(dtype)
        importance = torch.randn(x.shape[1]).mul_(3).exp_() if is_weighted else None
        actual, expected = (quantize_by_search(values, given, importance) for values in (x.cuda(), x))
        for name, pair in _parts(actual, expected).items():
            if not _same(*pair):
                return False, f"{name} differ for {dtype}, global_scale={given}, importance={is_weighted}"
        compared += x.numel()
    return True, f"quantize_by_search is bit-identical on {compared:,} values"
