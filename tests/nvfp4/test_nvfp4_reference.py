"""The reference, against the format's definition written with NumPy and ml_dtypes."""

import doctest

import cudaarch_nvfp4 as nvfp4
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nvfp4_helpers import DTYPES, FORMATS, assert_same_bits, assert_same_quantized, each_dtype, hard_values

F32 = np.float32
LARGEST = np.finfo(F32).max


@np.errstate(all="ignore")
def oracle(blocks, g):
    """Codes, scale bytes and decoded values of rows of 16 float32 values."""
    finite = np.isfinite(blocks).all(axis=1, keepdims=True)
    blocks = np.where(finite, blocks, F32(0))
    amax = np.abs(blocks).max(axis=1, keepdims=True)
    scales = np.minimum(amax / F32(6) / g, F32(448)).astype(ml_dtypes.float8_e4m3fn)
    step = g * scales.astype(F32)
    factor = np.where(step == 0, F32(0), np.minimum(F32(1) / step, LARGEST))
    codes = np.clip(blocks * factor, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    values = np.where(finite, codes.astype(F32) * step, F32("nan"))
    return codes.view(np.uint8), np.where(finite, scales.view(np.uint8), 0x7F), values


@each_dtype
@pytest.mark.parametrize("g", [None, 1.0, 0.0137, 2.0**-126, 3e35])
def test_matches_ml_dtypes(dtype, g):
    x = hard_values(dtype)
    wide = x.float().numpy()
    scale = np.abs(wide[np.isfinite(wide)]).max() / F32(2688) if g is None else F32(g)
    codes, scales, values = oracle(wide, scale)
    q = nvfp4.quantize(x, g, layout="linear")
    assert q.global_scale.item() == scale
    assert np.array_equal(q.data.numpy(), codes[:, 0::2] | codes[:, 1::2] << 4)
    assert np.array_equal(q.scales.view(torch.uint8).numpy(), scales)
    limit = torch.finfo(dtype).max
    assert_same_bits(nvfp4.dequantize(q, dtype), torch.from_numpy(values).clamp(-limit, limit).to(dtype))


@pytest.mark.parametrize(("hi_first", "first_byte"), [(False, 0xA7), (True, 0x7A)])
def test_nibble_order(device, hi_first, first_byte):
    x = torch.tensor([6.0, -1.0] + [0.0] * 14, device=device)
    assert nvfp4.quantize(x, hi_first=hi_first).data[0] == first_byte


def test_swizzled_offsets_and_padding(device):
    x = torch.randn(2, 70, 7 * 16, device=device)
    linear = nvfp4.quantize(x, layout="linear").scales.view(torch.uint8).view(140, 7).cpu()
    row, col = torch.arange(140)[:, None], torch.arange(7)
    expected = torch.zeros(256 * 8, dtype=torch.uint8)
    expected[(row // 128 * 2 + col // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + col % 4] = linear
    assert_same_bits(nvfp4.quantize(x).scales.view(torch.uint8).view(-1), expected)


@each_dtype
@pytest.mark.parametrize("g", [None, 2.0**-126, 1.0, 26.0, 3e38])
def test_only_blocks_with_nan_or_infinity_decode_to_nan(device, dtype, g):
    x = hard_values(dtype).to(device)
    q = nvfp4.quantize(x, g, layout="linear")
    finite = x.isfinite().all(dim=1)
    assert not q.data[~finite].any()
    assert (q.scales.view(torch.uint8)[~finite] == 0x7F).all()
    for out_dtype in DTYPES:
        out = nvfp4.dequantize(q, out_dtype)
        assert out[finite].isfinite().all()
        assert out[~finite].isnan().all()


@pytest.mark.parametrize("values", [[], [0.0], [float("nan"), float("inf")], [1e-44]])
def test_global_scale_is_never_zero_or_subnormal(device, values):
    assert nvfp4.global_scale(torch.tensor(values, device=device)) == torch.finfo(torch.float32).tiny


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    leading=st.lists(st.integers(0, 40), max_size=2),
    blocks=st.integers(0, 9),
    exponent=st.integers(-90, 120),
    source=st.sampled_from(FORMATS),
    target=st.sampled_from(FORMATS),
)
def test_any_shape_and_magnitude(leading, blocks, exponent, source, target):
    x = torch.randn(*leading, blocks * 16, generator=torch.Generator().manual_seed(blocks)) * 2.0**exponent
    q = nvfp4.quantize(x, None, *source)
    assert q.shape == x.shape
    assert_same_quantized(q.repack(hi_first=target[0], layout=target[1]), nvfp4.quantize(x, None, *target))
    # The widest gap, from 4 to 6, is a third of a block's range.
    error = (nvfp4.dequantize(q, torch.float32) - x).abs().view(x.numel() // 16, 16)
    assert (error <= x.abs().view_as(error).amax(dim=1, keepdim=True) * 0.18).all()


def test_docstring_examples():
    results = doctest.testmod(nvfp4._operations.functional)
    assert results.attempted and not results.failed
