"""Compilers, tracers, autograd, and two copies of the package in one process."""

import importlib
import re
import shutil
from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4 import _torch_private
from cudaarch_nvfp4._operations import gradients, operators, tensor_cores
from nvfp4_helpers import assert_same_bits, assert_same_quantized
from torch.fx.experimental.proxy_tensor import make_fx

REFUSAL = "no gradient through quantization"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def values(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("swizzled", [False, True])
def test_opcheck(device, swizzled):
    x, bias = values(2, 3, 64, device=device), values(48, device=device)
    q = nvfp4.quantize(values(48, 64, device=device), None, swizzled, "swizzled" if swizzled else "linear")
    weight = operators.flatten(q)
    calls = [
        (operators.global_scale, (x,)),
        (gradients.link_to_input, (q.global_scale, x)),
        (operators.quantize, (x.transpose(0, 1), q.global_scale, False, swizzled)),
        (operators.dequantize, (*weight, torch.float16)),
        (operators.linear, (x, None, *weight)),
        (operators.linear, (x.clone().requires_grad_(), bias.clone().requires_grad_(), *weight)),
    ]
    if device == "cpu" or tensor_cores.available(0):
        calls.append((operators.scaled_mm, (*weight, *weight, bias, torch.bfloat16)))
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def pipeline(x, weight, bias):
    q = nvfp4.quantize(x, nvfp4.global_scale(x), hi_first=True, layout="linear")
    return nvfp4.linear(nvfp4.dequantize(q), weight, bias), nvfp4.quantize(x), nvfp4.quantize(x, 0.01)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_without_graph_breaks(device, dynamic):
    backend = "aot_eager" if device == "cpu" and not dynamic else "inductor"
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=dynamic, backend=backend)
    weight, bias = nvfp4.quantize(values(48, 64, device=device)), values(48, device=device)
    for rows in (5, 300):
        x = values(rows, 64, device=device)
        actual, expected = compiled(x, weight, bias), pipeline(x, weight, bias)
        assert_same_bits(actual[0], expected[0])
        assert_same_quantized(actual[1], expected[1])
        assert_same_quantized(actual[2], expected[2])


def test_compile_scaled_mm():
    def product(x, weight):
        return nvfp4.scaled_mm(nvfp4.quantize(x), weight)

    x, weight = values(5, 64), nvfp4.quantize(values(48, 64))
    assert_same_bits(
        torch.compile(product, fullgraph=True, backend="aot_eager")(x, weight), product(x, weight)
    )


TRACERS = {
    "compile": lambda model, x: torch.compile(
        model, fullgraph=True, **({"mode": "reduce-overhead"} if x.is_cuda else {"backend": "aot_eager"})
    ),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_a_traced_model_runs_the_kernels(device, tracer):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16))
    nvfp4.quantize_model(model.to(device, torch.bfloat16))
    traced = TRACERS[tracer](model, values(4, 64, device=device))
    for _ in range(3):
        x = values(4, 64, device=device)
        assert_same_bits(traced(x), model(x))


def test_linear_has_gradients_for_x_and_bias(device):
    q = nvfp4.quantize(values(48, 64, device=device))
    x, bias = values(2, 3, 64, device=device).requires_grad_(), values(48, device=device).requires_grad_()
    upstream = values(2, 3, 48, device=device)
    expected = torch.autograd.grad(
        torch.nn.functional.linear(x, nvfp4.dequantize(q), bias), (x, bias), upstream
    )
    torch.testing.assert_close(torch.autograd.grad(nvfp4.linear(x, q, bias), (x, bias), upstream), expected)


THROUGH_QUANTIZATION = {
    "dequantize": lambda w: nvfp4.dequantize(nvfp4.quantize(w)),
    "given scale": lambda w: nvfp4.dequantize(nvfp4.quantize(w, 0.01)),
    "learned scale": lambda w: nvfp4.dequantize(nvfp4.quantize(w.detach(), w.abs().max())),
    "repacked": lambda w: nvfp4.dequantize(nvfp4.quantize(w, 0.01).repack(layout="linear")),
    "global_scale": nvfp4.global_scale,
    "linear": lambda w: nvfp4.linear(w.detach(), nvfp4.quantize(w)),
}


@pytest.mark.parametrize("name", THROUGH_QUANTIZATION)
def test_a_gradient_that_is_not_computed_is_an_error(device, name):
    weight = values(32, 64, device=device).requires_grad_()
    loss = THROUGH_QUANTIZATION[name](weight).sum() + weight.sum()
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()


def test_forward_mode_is_refused():
    q, x = nvfp4.quantize(values(32, 64)), values(2, 64)
    with pytest.raises(RuntimeError, match="no forward-mode gradients"):
        torch.func.jvp(lambda x: nvfp4.linear(x, q), (x,), (x,))


def test_scaled_mm_refuses_gradients():
    q = nvfp4.quantize(values(32, 64))
    with pytest.raises(RuntimeError, match=REFUSAL):
        nvfp4.scaled_mm(q, q, values(32).requires_grad_()).sum().backward()


def test_a_compiled_graph_refuses_only_when_backward_runs():
    weight, round_trip = values(32, 64).requires_grad_(), THROUGH_QUANTIZATION["dequantize"]
    out = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(weight)
    assert_same_bits(out, round_trip(weight))
    with pytest.raises(RuntimeError, match=REFUSAL):
        out.sum().backward()


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torchs_compiler_still_uses_the_private_functions_that_we_do():
    """Without a GPU nothing else would notice a torch that has dropped them."""
    wrapper = Path(torch.__file__).with_name("_inductor").joinpath("codegen/wrapper.py").read_text()
    assert "torch._C._dynamo.guards._empty_strided_cuda" in wrapper
    assert callable(_torch_private.empty_strided_cuda)


def test_one_file_has_all_private_names_of_torch():
    private = re.compile(r"\b(torch(\.\w+)*|forward_ad|nn)\._[A-Za-z]|from torch[\w.]* import _")
    sources = Path(nvfp4.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["_torch_private.py"]


def test_two_copies_in_one_process(device, tmp_path, monkeypatch):
    names = [f"first_{device}", f"second_{device}"]
    for name in names:
        shutil.copytree(nvfp4.__path__[0], tmp_path / name / "nvfp4")
    monkeypatch.syspath_prepend(tmp_path)
    copies = [importlib.import_module(f"{name}.nvfp4") for name in names]
    x = values(4, 64, device=device)

    def trace(copy):
        return make_fx(lambda x: copy.linear(x, copy.quantize(x)))(x)

    for name, graph in zip(names, map(trace, copies), strict=True):
        assert f"torch.ops.{name}__nvfp4.linear" in graph.code
        assert_same_bits(graph(x), nvfp4.linear(x, nvfp4.quantize(x)))
