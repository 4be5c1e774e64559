"""linear."""

from dataclasses import replace

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import FORMATS, assert_same_bits, each_dtype, each_format, exact_values, relative_error
from support import NeedsOtherHardware
from torch.nn import functional

each_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def check_linear(x, q, bias=None):
    """Compare with a float64 product of weights that were decoded without the package's code."""
    actual, weights = nvfp4.linear(x, q, bias), exact_values(q)
    assert (actual.shape, actual.dtype) == ((*x.shape[:-1], len(weights)), x.dtype)
    rounded = weights.to(x.dtype)
    for weight in (weights, rounded):
        exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
        # The weights and the result are each rounded once, and the sum is in float32.
        bound = torch.finfo(x.dtype).eps + x.shape[-1] ** 0.5 * torch.finfo(torch.float32).eps
        assert relative_error(actual, exact) <= bound
        # On the CPU `linear` calls F.linear, so only a kernel can be compared with that.
        if x.is_cuda:
            assert relative_error(actual, exact) <= 2 * relative_error(
                functional.linear(x, rounded, bias), exact
            )


@each_dtype
@each_format
def test_linear_in_each_format(device, dtype, hi_first, layout):
    q = nvfp4.quantize(torch.randn(200, 1216, device=device), None, hi_first, layout)
    check_linear(
        torch.randn(2, 3, 1216, device=device).to(dtype), q, torch.randn(200, device=device).to(dtype)
    )


@each_16_bit_dtype
@pytest.mark.parametrize("rows", [1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 100, 128, 129, 256, 500, 2100])
def test_linear_in_each_shape(cuda, dtype, rows):
    shapes = [(300, 16), (257, 32), (384, 96), (1000, 464), (513, 1056), (4096, 4096)]
    shapes += [(256, 20032), (8000, 2240), (9000, 1728), (14400, 2240), (20000, 1216), (30000, 1728)]
    for index, shape in enumerate(shapes):
        q = nvfp4.quantize(torch.randn(shape, device=cuda) * 0.02, None, *FORMATS[(index + rows) % 4])
        bias = torch.randn(shape[0], dtype=dtype, device=cuda) if rows % 2 else None
        check_linear(torch.randn(rows, shape[1], dtype=dtype, device=cuda), q, bias)


@each_16_bit_dtype
@pytest.mark.parametrize("hi_first", [False, True])
def test_linear_picks_out_every_code_under_every_scale(device, dtype, hi_first):
    scales = (
        torch.arange(256, dtype=torch.uint8, device=device)[:, None].repeat(1, 4).view(torch.float8_e4m3fn)
    )
    codes = torch.arange(64, dtype=torch.uint8, device=device) * 7 % 16
    data = (codes[0::2] | codes[1::2] << 4).repeat(256, 1)
    q = nvfp4.QuantizedTensor(data, scales, torch.ones((), device=device), hi_first=hi_first, layout="linear")
    picked = nvfp4.linear(torch.eye(64, dtype=dtype, device=device), q)
    torch.testing.assert_close(picked, exact_values(q).to(dtype).t(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("weights", "inputs"), [(1e-30, 1e30), (1e30, 1e-25), (1e-15, 1e-15), (1e15, 1e15)])
def test_linear_far_from_one(device, weights, inputs):
    q = nvfp4.quantize(torch.randn(128, 256, device=device) * weights)
    check_linear(torch.randn(4, 256, dtype=torch.bfloat16, device=device) * inputs, q)


def test_linear_with_odd_views(device):
    q = nvfp4.quantize(torch.randn(128, 64, device=device))
    values = torch.randn(64 * 65, dtype=torch.bfloat16, device=device)
    for x in (values[1:257].view(4, 64), values.view(64, 65).t(), values[:64], values[:64].expand(3, 64)):
        check_linear(x, q, values[1:257:2])


@pytest.mark.parametrize(("rows", "n", "k"), [(0, 32, 64), (3, 0, 64), (3, 32, 0)])
def test_linear_of_nothing(device, rows, n, k):
    x, weight, bias = (
        torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((rows, k), (n, k), n)
    )
    assert_same_bits(nvfp4.linear(x, nvfp4.quantize(weight), bias), functional.linear(x, weight, bias))


def test_nan_reaches_only_its_own_row_and_column(device):
    weight, x = torch.randn(130, 96, device=device), torch.randn(5, 96, dtype=torch.bfloat16, device=device)
    weight[7, 90] = x[3, 0] = float("nan")
    q = nvfp4.quantize(weight)
    real = nvfp4.quantize(torch.ones_like(weight)).scales.view(torch.uint8) != 0
    q = replace(q, scales=torch.where(real, q.scales.view(torch.uint8), 0x7F).view(q.scales.dtype))
    expected = (torch.arange(5)[:, None] == 3) | (torch.arange(130) == 7)
    assert torch.equal(nvfp4.linear(x, q).isnan().cpu(), expected)


@pytest.mark.parametrize("rows", [1, 16, 100])
def test_few_rows_never_make_wide_weights(cuda, rows):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        raise NeedsOtherHardware("needs a GPU with bf16 tensor cores")
    q = nvfp4.quantize(torch.randn(2048, 2048, device=cuda))
    x = torch.randn(rows, 2048, dtype=torch.bfloat16, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    out = nvfp4.linear(x, q)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2048 * 2048 * 2
    assert all(torch.equal(nvfp4.linear(x, q), out) for _ in range(20))


def test_linear_follows_autocast(device):
    q = nvfp4.quantize(torch.randn(32, 64, device=device))
    x, bias = torch.randn(2, 64, device=device), torch.randn(32, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = nvfp4.linear(x, q, bias)
    assert_same_bits(actual, nvfp4.linear(x.bfloat16(), q, bias.bfloat16()))
