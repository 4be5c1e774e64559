"""Layers that quantize their input, and is_available, which decides whether they can."""

import sys
from types import SimpleNamespace

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4 import _availability
from cudaarch_nvfp4._availability import is_available
from cudaarch_nvfp4._operations import activations, launch, operators, tensor_cores
from cudaarch_nvfp4._operations.activations import MOST_UNQUANTIZED_ROWS, linear_quantizing_inputs
from nvfp4_emulation import emulated_scaled_mm
from nvfp4_helpers import assert_same_bits, each_dtype, each_format, exact_values
from torch.nn import functional

MANY = MOST_UNQUANTIZED_ROWS + 1


@pytest.fixture(autouse=True)
def _first_use():
    caches = tensor_cores.check_device, activations.has_tensor_cores
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.fixture
def with_tensor_cores(device, monkeypatch):
    """Emulate torch's matmul where the device lacks them. The list gets an entry for each such product."""
    calls = []
    is_real = device == "cuda" and tensor_cores.available(0)
    product = functional.scaled_mm if is_real else emulated_scaled_mm
    monkeypatch.setattr(functional, "scaled_mm", lambda *a, **k: calls.append(a) or product(*a, **k))
    if device == "cpu":
        monkeypatch.setattr(launch, "scale_sums", nvfp4.reference.scale_sums)
        monkeypatch.setattr(activations, "has_tensor_cores", lambda device: True)
    else:
        monkeypatch.setattr(tensor_cores, "available", lambda device: True)
        tensor_cores.check_device(0)
        calls.clear()
    return calls


@pytest.fixture
def without_tensor_cores(monkeypatch):
    monkeypatch.setattr(tensor_cores, "available", lambda device: False)


def operands(device, rows, cols=96, dtype=torch.bfloat16, outputs=50):
    x, bias = (torch.randn(shape).to(device, dtype) for shape in ((*rows, cols), (outputs,)))
    return x, nvfp4.quantize(torch.randn(outputs, cols, device=device)), bias


def assert_has_quantized_input(actual, x, q, bias, input_scale=None):
    """Each element must be the exact product, rounded once, apart from the error of float32 sums."""
    left, right = exact_values(nvfp4.quantize(x, input_scale)).double(), exact_values(q).double()
    exact = left @ right.T + (0 if bias is None else bias.double())
    assert (actual.shape, actual.dtype) == (exact.shape, x.dtype)
    slack = 2.0**-19 * (left.abs() @ right.abs().T + exact.abs())
    assert ((exact - slack).to(x.dtype) <= actual).all() and (actual <= (exact + slack).to(x.dtype)).all()


@each_dtype
@each_format
def test_many_rows_use_tensor_cores(device, with_tensor_cores, dtype, hi_first, layout):
    x, q, bias = operands(device, (3, MANY // 3 + 1), dtype=dtype)
    q, clipping = q.repack(hi_first=hi_first, layout=layout), nvfp4.global_scale(x) / 3
    for given, scale, always in [(bias, None, False), (None, clipping, True)]:
        assert_has_quantized_input(linear_quantizing_inputs(x, q, given, scale, always), x, q, given, scale)
    assert len(with_tensor_cores) == 2


@each_dtype
@pytest.mark.parametrize("outputs", [50, 64])
def test_without_tensor_cores_always_emulates_them(device, without_tensor_cores, dtype, outputs):
    x, q, bias = operands(device, (MANY, 2), dtype=dtype, outputs=outputs)
    x, q = x.transpose(0, 1), q.repack(hi_first=True, layout="linear")
    for scale in (None, nvfp4.global_scale(x) / 3):
        assert_has_quantized_input(linear_quantizing_inputs(x, q, bias, scale, True), x, q, bias, scale)
        assert_same_bits(linear_quantizing_inputs(x, q, bias, scale, False), nvfp4.linear(x, q, bias))


@pytest.mark.parametrize(
    ("rows", "cols"),
    [((), 96), ((0,), 96), ((2, MOST_UNQUANTIZED_ROWS // 2), 96), ((MANY,), 48), ((MANY,), 0)],
)
def test_few_rows_and_other_widths_are_never_quantized(device, with_tensor_cores, rows, cols):
    x, q, bias = operands(device, rows, cols)
    assert_same_bits(linear_quantizing_inputs(x, q, bias, None, True), nvfp4.linear(x, q, bias))
    assert not with_tensor_cores


def test_a_gpu_that_fails_its_test_product_is_tested_once_and_runs_linear(cuda, monkeypatch):
    calls = []
    monkeypatch.setattr(tensor_cores, "available", lambda device: True)
    monkeypatch.setattr(
        functional, "scaled_mm", lambda *a, **k: calls.append(a) or -emulated_scaled_mm(*a, **k)
    )
    x, q, bias = operands(cuda, (MANY,))
    for _ in range(2):
        assert_same_bits(linear_quantizing_inputs(x, q, bias, None, False), nvfp4.linear(x, q, bias))
    assert len(calls) == 1


@pytest.mark.parametrize("rows", [4, MANY])
def test_autocast(device, rows):
    x, q, bias = operands(device, (rows,), dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        actual = linear_quantizing_inputs(x, q, bias, None, True)
    assert_same_bits(actual, linear_quantizing_inputs(x.bfloat16(), q, bias.bfloat16(), None, True))


def test_the_gradients_are_those_of_linear(device):
    x, q, bias = operands(device, (MANY,))
    expected = linear_quantizing_inputs(x, q, bias, None, True)
    inputs, upstream = (x.requires_grad_(), bias.requires_grad_()), torch.randn_like(expected)
    actual = linear_quantizing_inputs(x, q, bias, nvfp4.global_scale(x), True)
    assert_same_bits(actual, expected)
    found, wanted = (torch.autograd.grad(out, inputs, upstream) for out in (actual, nvfp4.linear(x, q, bias)))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_one_compiled_graph_serves_few_rows_and_many(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(linear_quantizing_inputs, fullgraph=True, dynamic=True, backend=backend)
    scale = torch.tensor(0.002, device=device)
    for rows, stance in [(5, "default"), (MANY, "fail_on_recompile")]:
        arguments = (*operands(device, (rows,)), scale, True)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(*arguments), linear_quantizing_inputs(*arguments))


def test_opcheck(device):
    x, q, bias = operands(device, (MANY,))
    arguments = x.requires_grad_(), bias.requires_grad_(), *operators.flatten(q), q.global_scale, True
    assert set(torch.library.opcheck(activations.operator, arguments).values()) == {"SUCCESS"}


def test_a_graph_follows_new_inputs(cuda):
    x, q, bias = operands(cuda, (MANY,))
    linear_quantizing_inputs(x, q, bias, None, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = linear_quantizing_inputs(x, q, bias, None, True)
    x.normal_(std=5)
    graph.replay()
    assert_has_quantized_input(actual, x, q, bias)


def assert_refused(answer, words):
    assert not answer and words in answer.reason and str(answer) == answer.reason


def test_the_cpu_is_available_without_tensor_cores():
    answer = is_available(torch.device("cpu"))
    assert answer and "CPU" in str(answer)
    assert_refused(is_available("cpu", tensor_cores=True), "no FP4 tensor cores")
    with pytest.raises(AttributeError):
        answer.reason = ""


@pytest.mark.parametrize(
    ("given", "words"), [("meta", "on meta devices"), ("gpu", "'gpu' is not a device"), (1.5, "not a device")]
)
def test_other_devices_are_refused(given, words):
    assert_refused(is_available(given), words)


@pytest.fixture
def two_gpus(monkeypatch):
    """Make torch report two GPUs, of which the second is current. The list gets each one that is loaded."""
    loaded = []
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, current_device=lambda: 1)
    stand_in = SimpleNamespace(
        cuda=cuda, device=torch.device, version=SimpleNamespace(cuda="13.0"), __version__="2.11"
    )
    monkeypatch.setattr(_availability, "torch", stand_in)
    monkeypatch.setattr(launch, "plans_for", loaded.append)
    return loaded


def test_the_gpu_that_is_named_is_asked(two_gpus):
    assert all(is_available(each) for each in (None, "cuda", 0, "cuda:0", torch.device("cuda", 1)))
    assert two_gpus == [1, 1, 0, 0, 1]
    for index in (2, -1, 256, "cuda:2"):
        assert_refused(is_available(index), "must be from 0 to 1")


def test_a_torch_without_a_gpu_or_without_cuda(two_gpus):
    _availability.torch.cuda.is_available = lambda: False
    assert_refused(is_available(), "sees no CUDA device")
    _availability.torch.version.cuda = None
    assert_refused(is_available(), "install a CUDA build of torch")


def test_a_package_whose_kernels_were_never_built(two_gpus, monkeypatch):
    monkeypatch.setattr(launch, "plans_for", launch.LaunchPlans)
    monkeypatch.setitem(sys.modules, "cudaarch_nvfp4._cudaarch", None)
    assert_refused(is_available(), "install the package with pip")


@pytest.mark.parametrize(("module", "name"), [(launch, "plans_for"), (_availability, "check_device")])
def test_the_reasons_of_the_loader_and_of_scaled_mm_are_passed_on(two_gpus, monkeypatch, module, name):
    def refuse(index):
        raise RuntimeError(f"a cause on GPU {index}\n  and its remedy")

    monkeypatch.setattr(module, name, refuse)
    assert is_available(tensor_cores=True).reason == "a cause on GPU 1\n  and its remedy"
    assert bool(is_available()) == (name == "check_device")


def test_this_gpu(cuda):
    assert is_available() and is_available(cuda) and not is_available(torch.cuda.device_count())
    answer = is_available(tensor_cores=True)
    assert bool(answer) == tensor_cores.available(0) and "FP4 tensor cores" in answer.reason
