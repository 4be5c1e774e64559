"""Bad arguments, and the self-test."""

from dataclasses import replace

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4 import __main__ as self_test
from cudaarch_nvfp4._operations import launch, matmul
from cudaarch_nvfp4._self_test import products

MISTAKES = [
    (lambda x, q: nvfp4.quantize([1.0] * 16), TypeError, "must be a torch.Tensor, not list"),
    (lambda x, q: nvfp4.quantize(x.double()), TypeError, "not torch.float64"),
    (lambda x, q: nvfp4.global_scale(x.int()), TypeError, "not torch.int32"),
    (lambda x, q: nvfp4.quantize(x[:, :20]), ValueError, r"multiple of 16.*\(8, 20\): pad"),
    (lambda x, q: nvfp4.quantize(x[0, 0]), ValueError, "multiple of 16"),
    (lambda x, q: nvfp4.quantize(x, layout="blocked"), ValueError, '"swizzled" or "linear"'),
    (lambda x, q: nvfp4.quantize(x, None, "linear"), TypeError, "hi_first must be True or False"),
    (lambda x, q: nvfp4.quantize(x, True), TypeError, "a number or a tensor"),
    (lambda x, q: nvfp4.quantize(x, 0), ValueError, "positive, finite and normal"),
    (lambda x, q: nvfp4.quantize(x, 1e-40), ValueError, "positive, finite and normal"),
    (lambda x, q: nvfp4.quantize(x, float("nan")), ValueError, "positive, finite and normal"),
    (lambda x, q: nvfp4.quantize(x, torch.tensor(-1.0)), ValueError, "positive, finite and normal"),
    (lambda x, q: nvfp4.quantize(x, x[0]), ValueError, "one number"),
    (lambda x, q: nvfp4.dequantize(x), TypeError, "QuantizedTensor, not torch.Tensor"),
    (lambda x, q: nvfp4.dequantize(q, "bf16"), TypeError, "dtype must be"),
    (lambda x, q: nvfp4.linear(x[:, :16], q), ValueError, r"\(8, 16\) by weights of \(8, 32\)"),
    (lambda x, q: nvfp4.linear(x, nvfp4.quantize(x[None])), ValueError, r"\[N, K\]"),
    (lambda x, q: nvfp4.linear(x, q.to("meta")), ValueError, "weights are on meta"),
    (lambda x, q: nvfp4.linear(x, q, x[0]), ValueError, r"bias must be a tensor of shape \(8,\)"),
    (lambda x, q: nvfp4.linear(x, q, x[:, 0].half()), TypeError, r"bias.to\(torch.float32\)"),
    (lambda x, q: nvfp4.scaled_mm(x, q), TypeError, "qa must be"),
    (lambda x, q: nvfp4.scaled_mm(*[nvfp4.quantize(x[:, :16])] * 2), ValueError, "multiple of 32, not 16"),
    (lambda x, q: nvfp4.Linear(20, 8), ValueError, "multiple of 16"),
    (lambda x, q: q.to(torch.float16), TypeError, "use dequantize"),
    (lambda x, q: replace(q, layout="linear"), ValueError, "check the layout"),
    (lambda x, q: replace(q, data=q.data[::2]), ValueError, "contiguous"),
    (lambda x, q: replace(q, data=q.data[:, :4].clone()), ValueError, "multiple of 8"),
    (lambda x, q: replace(q, global_scale=1.0), TypeError, "tensor, not float"),
    (lambda x, q: replace(q, scales=q.scales.to("meta")), ValueError, "one device"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(device, mistake, error, message):
    x = torch.randn(8, 32, device=device)
    q = nvfp4.quantize(x)
    with pytest.raises(error, match=message):
        mistake(x, q)


def test_self_test_fails_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert self_test.main([]) == 1
    assert "no GPU to test" in capsys.readouterr().err


def test_self_test_passes(cuda, capsys):
    assert self_test.main([]) == 0
    assert "bit-identical" in capsys.readouterr().out


def test_self_test_notices_swapped_nibbles(cuda, monkeypatch, capsys):
    matrix = launch.matrix_of
    monkeypatch.setattr(
        launch, "matrix_of", lambda shape, hi_first, layout: matrix(shape, not hi_first, layout)
    )
    for cached in ("quantizer", "_plan_search", "_plan_dequantize"):
        monkeypatch.setattr(launch, cached, getattr(launch, cached).__wrapped__)
    assert self_test.main([]) == 1
    assert "FAIL  reference   the codes differ" in capsys.readouterr().out


def test_self_test_notices_each_kernel_and_the_experts(cuda, monkeypatch):
    run_plan = matmul.run_plan
    for broken in {each.family: each for each in matmul.device_at(0).kernels}.values():

        def run_with_a_fault(device, plan, *operands, broken=broken):
            return run_plan(device, plan, *operands).roll(int(plan.kernel == broken), 0)

        monkeypatch.setattr(matmul, "run_plan", run_with_a_fault)
        passed, detail = products.check_each_kernel()
        assert not passed and broken.name in detail
    monkeypatch.setattr(products, "routed_linear", lambda *given: nvfp4.routed_linear(*given).flip(1))
    assert not products.check_experts()[0]
