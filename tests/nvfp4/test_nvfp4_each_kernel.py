"""Every shape of every product kernel, with each way of splitting, on a GPU."""

from dataclasses import replace

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4._products.plan import FEW_ROWS, HOPPER, TILED
from nvfp4_helpers import FORMATS, assert_same_bits, exact_values, relative_error
from nvfp4_plans import dtype_of, each_launch, run_kernel, sortings_of
from support import NeedsOtherHardware
from torch.nn import functional


@pytest.fixture(params=[FEW_ROWS, TILED, HOPPER])
def launches(cuda, request):
    found = [each for each in each_launch() if each[1].family == request.param]
    if not found:
        raise NeedsOtherHardware(f"this GPU has no {request.param} kernel")
    return found


def formats_of(kernel):
    return [each for each in FORMATS if kernel.family != HOPPER or each[1] == "swizzled"]


def test_the_error_is_within_twice_torchs_and_the_bits_repeat(launches):
    for index, (device, kernel, splits) in enumerate(launches):
        dtype, formats = dtype_of(kernel), formats_of(kernel)
        for rows, cols, batch in [(2, 768, 1), (522, 2080, 41), (1001, 1216, 300), (9000, 704, 1100)]:
            hi_first, layout = formats[index % len(formats)]
            rows += rows % 2 if kernel.family == HOPPER else 0
            weight = torch.randn(rows, cols + (-cols % 64 if layout == "linear" else 0), device="cuda")
            q = nvfp4.quantize(weight, None, hi_first, layout)
            x, bias = (torch.randn(each, device="cuda").to(dtype) for each in ((batch, q.shape[1]), rows))
            actual, weights = run_kernel(device, kernel, splits, x, q, bias * 30), exact_values(q)
            exact = functional.linear(x.double(), weights.double(), (bias * 30).double())
            torchs = relative_error(functional.linear(x, weights.to(dtype), bias * 30), exact)
            # Two values are too few for torch's error to be a fair measure.
            allowed = 2 * torchs if rows > 2 else torch.finfo(dtype).eps
            assert relative_error(actual, exact) <= allowed, (kernel.name, splits, rows, hi_first, layout)
            assert_same_bits(run_kernel(device, kernel, splits, x, q, bias * 30), actual)


def test_every_code_under_every_scale_is_exact(launches):
    scales = torch.arange(256, dtype=torch.uint8, device="cuda")[:, None].repeat(1, 48)
    codes = (torch.arange(768, device="cuda") * 7 // 3 % 16).byte()
    data, one = (codes[0::2] | codes[1::2] << 4).repeat(256, 1), torch.ones((), device="cuda")
    q = nvfp4.QuantizedTensor(data, scales.view(torch.float8_e4m3fn), one, hi_first=False, layout="linear")
    for device, kernel, splits in launches:
        eye = torch.eye(768, dtype=dtype_of(kernel), device="cuda")
        for hi_first, layout in formats_of(kernel):
            picked = run_kernel(device, kernel, splits, eye, q.repack(hi_first=hi_first, layout=layout))
            torch.testing.assert_close(
                picked, exact_values(q).to(eye.dtype).t(), rtol=0, atol=0, equal_nan=True
            )


def test_nan_reaches_only_its_own_row_and_column(launches):
    weight, x = torch.randn(130, 736, device="cuda"), torch.randn(5, 736, device="cuda")
    weight[7, 730] = x[3, 0] = float("nan")
    q = nvfp4.quantize(weight)
    real = nvfp4.quantize(torch.ones_like(weight)).scales.view(torch.uint8) != 0
    q = replace(q, scales=torch.where(real, q.scales.view(torch.uint8), 0x7F).view(q.scales.dtype))
    expected = (torch.arange(5)[:, None] == 3) | (torch.arange(130) == 7)
    for device, kernel, splits in launches:
        actual = run_kernel(device, kernel, splits, x.to(dtype_of(kernel)), q)
        assert torch.equal(actual.isnan().cpu(), expected), (kernel.name, splits)


@pytest.mark.parametrize(("rows", "tokens"), [(202, 90), (3002, 900)])
def test_routes_give_the_bits_of_the_dense_product(launches, rows, tokens):
    experts = nvfp4.quantize_experts(
        torch.randn(7, rows, 736, device="cuda") * torch.rand(7, 1, 1, device="cuda")
    )
    # One expert takes most routes, one takes none, and some routes go nowhere.
    ids = torch.tensor([-1, 0, 2, 3, 4, 5, 6, 7, 2**32] + [3] * 9, device="cuda")[
        torch.randint(18, (tokens, 3))
    ]
    for device, kernel, splits in launches:
        x, bias = (
            torch.randn(each, device="cuda").to(dtype_of(kernel)) for each in ((tokens, 736), (7, rows))
        )
        dense = [run_kernel(device, kernel, splits, x, *each) for each in zip(experts, bias, strict=True)]
        every = torch.stack([*dense, torch.zeros_like(dense[0])], dim=1)
        expected = every.take_along_dim(torch.where((ids < 0) | (ids > 7), 7, ids)[..., None], dim=1)
        for sorts_routes in sortings_of(kernel, splits):
            actual = run_kernel(device, kernel, splits, x, experts, bias, ids, sorts_routes)
            assert_same_bits(actual.view_as(expected), expected)


def test_weights_that_the_kernel_before_has_just_written_are_read(launches):
    """Each product writes the next one's codes. A dependent launch starts before they are there."""
    for device, kernel, splits in launches:
        dtype = dtype_of(kernel)
        first = nvfp4.quantize(torch.randn(512, 16384, device="cuda"))
        shape = nvfp4.quantize(torch.randn(64, 2048, device="cuda"))
        x, y = torch.randn(64, 16384, device="cuda").to(dtype), torch.randn(8, 2048, device="cuda").to(dtype)

        def chain(between, launch=(device, kernel, splits), x=x, y=y, first=first, shape=shape):
            codes = run_kernel(*launch, x, first).view(torch.uint8)
            between()
            return run_kernel(*launch, y, replace(shape, data=codes))

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            actual = chain(lambda: None)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert_same_bits(actual, chain(torch.cuda.synchronize))
