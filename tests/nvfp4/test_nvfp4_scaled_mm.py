"""scaled_mm. Where there are no FP4 tensor cores, torch's matmul is emulated and the rest is real."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4._operations import launch, matmul, tensor_cores
from cudaarch_nvfp4._self_test import products as self_test
from nvfp4_emulation import emulated_scaled_mm
from nvfp4_helpers import FORMATS, assert_same_bits, each_dtype, each_format, exact_values, hard_values
from support import NeedsOtherHardware, python
from torch.nn import functional

import hatch_cudaarch as ca


@pytest.fixture(autouse=True)
def _first_use():
    tensor_cores.check_device.cache_clear()
    yield
    tensor_cores.check_device.cache_clear()


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(functional, "scaled_mm", emulated_scaled_mm)
    monkeypatch.setattr(tensor_cores, "available", lambda device: True)


@pytest.fixture
def reference_kernels(monkeypatch, emulated):
    monkeypatch.setattr(launch, "scale_sums", nvfp4.reference.scale_sums)
    monkeypatch.setattr(matmul, "linear", nvfp4.reference.linear)


@pytest.fixture
def fp4_gpu(cuda, request):
    if not tensor_cores.available(0):
        request.getfixturevalue("emulated")
    return cuda


@pytest.fixture(params=["reference", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def product(request):
    """Multiply CPU tensors by the reference, by the GPU's Python code, or on the GPU."""
    if request.param == "gpu":
        device = request.getfixturevalue("fp4_gpu")
        return lambda a, b, bias, dtype: nvfp4.scaled_mm(
            a.to(device), b.to(device), None if bias is None else bias.to(device), dtype
        ).cpu()
    if request.param == "emulated":
        request.getfixturevalue("reference_kernels")
        return tensor_cores.multiply
    return nvfp4.scaled_mm


def check(product, a, b, bias, dtype):
    """Each element must be the exact product, rounded once, apart from the error of float32 sums."""
    actual = product(a, b, bias, dtype)
    left, right = exact_values(a).double(), exact_values(b).double()
    exact = left @ right.T + (0 if bias is None else bias.double())
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    slack = 2.0**-19 * (left.abs() @ right.abs().T + exact.abs())
    assert ((exact - slack).to(dtype) <= actual).all() and (actual <= (exact + slack).to(dtype)).all()


@pytest.mark.parametrize("b_format", FORMATS, ids=str)
@each_format
def test_each_pair_of_formats(product, b_format, hi_first, layout):
    a = nvfp4.quantize(torch.randn(2, 70, 96), None, hi_first, layout)
    b = nvfp4.quantize(torch.randn(48, 96) * 9, None, *b_format)
    check(product, a, b, torch.randn(48).bfloat16() * 50, torch.bfloat16)


@each_dtype
@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 32), (1, 1, 64), (5, 131, 160), (130, 200, 256)])
def test_each_shape_and_type(product, dtype, m, n, k):
    a, b = nvfp4.quantize(torch.randn(m, k)), nvfp4.quantize(torch.randn(n, k))
    for bias in (None, (torch.randn(2 * n) * 9).to(dtype)[1::2]):
        check(product, a, b, bias, dtype)


@pytest.mark.parametrize(
    ("left", "right"), [(1e35, 1e-33), (1e-33, 1e35), (1e-17, 1e-17), (1e18, 1e18)], ids=str
)
def test_global_scales_far_from_one(product, left, right):
    a, b = nvfp4.quantize(torch.randn(4, 64) * left), nvfp4.quantize(torch.randn(16, 64) * right)
    check(product, a, b, None, torch.float32)


def test_zeros_stay_zero_where_the_product_of_the_scales_overflows(product):
    q = nvfp4.quantize(torch.eye(32) * 1e30)
    assert torch.equal(product(q, q, None, torch.float32), torch.full((32,), torch.inf).diag())


@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 64), (3, 0, 64), (3, 32, 0)])
def test_a_product_of_nothing(product, m, n, k):
    x, weight, bias = torch.ones(m, k), torch.ones(n, k), torch.ones(n)
    actual = product(nvfp4.quantize(x), nvfp4.quantize(weight), bias, torch.float32)
    assert_same_bits(actual, functional.linear(x, weight, bias))


def test_misaligned_operands(reference_kernels):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.view(-1)])[1:].view_as(tensor)

    q = nvfp4.quantize(torch.randn(64, 64))
    q = replace(q, data=shifted(q.data), scales=shifted(q.scales))
    check(tensor_cores.multiply, q, q, None, torch.float16)


def test_autocast_changes_nothing():
    q = nvfp4.quantize(torch.randn(16, 64))
    with torch.autocast("cpu", torch.bfloat16):
        actual = nvfp4.scaled_mm(q, q, None, torch.float32)
    assert_same_bits(actual, nvfp4.scaled_mm(q, q, None, torch.float32))


def test_torch_accepts_the_call_on_meta_tensors():
    a, b = (nvfp4.quantize(torch.randn(shape)).to("meta") for shape in ((2, 70, 96), (50, 96)))
    sums = tensor_cores.block_sums(a, b)
    assert (sums.shape, sums.dtype) == ((140, 64), torch.float32)


def test_torchs_cuda_code_passes_the_call_to_cublas(cuda):
    """torch checks more on a GPU than on meta tensors. Only cuBLAS then finds that FP4 is missing."""
    if tensor_cores.available(0) or not ca.arch(ca.gpus()[0].capability).supports("fp8"):
        raise NeedsOtherHardware("needs a GPU with FP8 tensor cores and no FP4 ones")
    for rows in (1, 70):
        a, b = (nvfp4.quantize(torch.randn(shape, device=cuda)) for shape in ((rows, 96), (50, 96)))
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
            tensor_cores.block_sums(a, b)
    with pytest.raises(RuntimeError, match=r"needs FP4 tensor cores, and .+ has none: use linear"):
        nvfp4.scaled_mm(a, b)


def test_the_version_of_cublas():
    installed = [each.version for each in metadata.distributions() if each.name.startswith("nvidia-cublas")]
    if not installed:
        pytest.skip("needs cuBLAS from pip")
    assert installed[0].startswith(tensor_cores.cublas_version() + ".")


@pytest.fixture
def machine_with(monkeypatch, reference_kernels):
    """Make `check_device` see a GPU and a cuBLAS, while its products run on the CPU."""

    def pretend(capability, cublas):
        def known_faults(component, version, device):
            faults = ca.load_registry().cuda.faults.items()
            here = ca.Version.parse(capability)
            return {name: each.description for name, each in faults if each.affects(component, version, here)}

        found = SimpleNamespace(name="Stand-in", capability=capability)
        loader = SimpleNamespace(gpu=lambda device: found, known_faults=known_faults)
        monkeypatch.setitem(sys.modules, "cudaarch_nvfp4._cudaarch", loader)
        monkeypatch.setattr(tensor_cores, "cublas_version", lambda: cublas)
        monkeypatch.setattr(tensor_cores, "_outside_capture", lambda device: nullcontext("cpu"))

    return pretend


@pytest.mark.parametrize("capability", ["10.0", "10.3", "10.7", "11.0", "12.1"])
def test_only_a_cublas_whose_fault_cannot_be_avoided_is_refused(machine_with, capability):
    refused = []
    for cublas in ("12.8.4", "13.1.0", "13.4.0", "13.5.1", "13.6.1", "13.6.2", "13.7.0", "13.8.0", "13.11.0"):
        machine_with(capability, cublas)
        tensor_cores.check_device.cache_clear()
        try:
            tensor_cores.check_device(0)
        except RuntimeError as error:
            assert f"refuses cuBLAS {cublas} on Stand-in" in str(error) and "use linear" in str(error)
            refused.append(cublas)
    assert refused == (["13.5.1", "13.6.1", "13.7.0"] if capability in ("10.3", "10.7") else [])


def test_the_avoided_faults_are_in_the_registry():
    assert set(tensor_cores.AVOIDED_FAULTS) <= ca.load_registry().cuda.faults.keys()


DAMAGE = {
    "a factor": lambda sums: sums * 1.01,
    "NaN": lambda sums: sums.index_fill(1, torch.tensor([3], device=sums.device), torch.nan),
    "the last tile": lambda sums: functional.pad(sums[:, :128], (0, sums.shape[1] - 128)),
    "the last row": lambda sums: torch.cat([sums[:-1], sums[:1]]),
}


def damage_cublas(monkeypatch, damage):
    monkeypatch.setattr(functional, "scaled_mm", lambda *a, **k: damage(emulated_scaled_mm(*a, **k)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_wrong_test_product_is_refused_every_time(machine_with, monkeypatch, damage):
    machine_with("12.1", "13.1.1")
    damage_cublas(monkeypatch, DAMAGE[damage])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"test product wrong on Stand-in .* cuBLAS 13\.1\.1"):
            tensor_cores.check_device(0)


def test_the_test_product_runs_once_for_each_gpu_and_draws_no_random_numbers(machine_with, monkeypatch):
    machine_with("12.1", "13.1.1")
    calls, state = [], torch.get_rng_state()
    damage_cublas(monkeypatch, lambda sums: calls.append(sums) or sums)
    for device in (0, 0, 1, 0):
        tensor_cores.check_device(device)
    assert len(calls) == 2 and torch.equal(torch.get_rng_state(), state)


@each_dtype
@pytest.mark.parametrize("cols", [64, 56, 61])
def test_the_scaling_kernel_matches_the_reference(cuda, dtype, cols):
    sums = hard_values(torch.float32).view(-1)[: 1 << 18].view(-1, 64)
    bias = torch.randn(cols + 1).to(dtype)
    for scales in [(1.0, 1.0), (0.37, 3e-4), (1e-30, 1e-15), (1e30, 1e15), (1e35, 1e-33)]:
        a, b = torch.tensor(scales)
        for given, on_gpu in ((None, None), (bias[1:], bias.cuda()[1:])):
            actual = launch.scale_sums(sums.cuda(), cols, a.cuda(), b.cuda(), on_gpu, dtype)
            assert_same_bits(actual, nvfp4.reference.scale_sums(sums, cols, a, b, given, dtype))


def test_each_stream_keeps_its_own_scale(fp4_gpu):
    operands = [nvfp4.quantize(torch.full((64, 64), value, device=fp4_gpu)) for value in (2.0, 3.0)]
    expected = [nvfp4.scaled_mm(q, q) for q in operands]
    streams = [torch.cuda.Stream() for _ in operands]
    actual = []
    torch.cuda.synchronize()
    for _ in range(2):
        for stream, q in zip(streams, operands, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1 << 26)
                actual.append(nvfp4.scaled_mm(q, q))
    torch.cuda.synchronize()
    assert [out.unique().item() for out in (*expected, *actual)] == [256, 576] * 3


FIRST_CALL = """
import sys, torch, cudaarch_nvfp4 as nvfp4
from cudaarch_nvfp4._operations import tensor_cores
from nvfp4_emulation import emulated_scaled_mm, real_scaled_mm
from torch.nn import functional

how, error = sys.argv[1], float(sys.argv[2])
is_emulated = not tensor_cores.available(0)
fp8, one = torch.ones(16, 16, device="cuda").to(torch.float8_e4m3fn), torch.ones(1, device="cuda")

def scaled_mm(*arguments, **named):
    if not is_emulated:
        return real_scaled_mm(*arguments, **named) * error
    if torch.cuda.get_device_capability() >= (8, 9):
        # An FP8 product makes torch set up cuBLASLt, as an FP4 one would.
        whole = functional.ScalingType.TensorWise
        real_scaled_mm(fp8, fp8.t(), one, whole, one, whole)
    return emulated_scaled_mm(*arguments, **named) * error

functional.scaled_mm, tensor_cores.available = scaled_mm, lambda device: True
x = torch.ones(40, 64, device="cuda")

def square(x):
    q = nvfp4.quantize(x)
    return nvfp4.scaled_mm(q, q)

if how == "compiled":
    compiled = torch.compile(square, fullgraph=True, mode="reduce-overhead")
    for value in (1, 2, 3):
        out = compiled(x.fill_(value))
else:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode=how):
        out = square(x)
    x.fill_(3)
    graph.replay()
print(out.unique().item())
"""


@pytest.mark.parametrize("how", ["global", "thread_local", "compiled"])
def test_the_first_call_may_be_inside_a_capture(cuda, how):
    assert python("-c", FIRST_CALL, how, 1, cwd=Path(__file__).parent).succeeded().out == "576.0\n"


def test_a_wrong_product_is_refused_inside_a_capture_too(cuda):
    assert "gets a test product wrong" in python("-c", FIRST_CALL, "global", 2, cwd=Path(__file__).parent).err


def test_the_self_test_passes_scaled_mm(fp4_gpu):
    passed, detail = self_test.check_scaled_mm()
    assert passed and "96 products" in detail, detail


MISTAKES = {
    "M=1,": lambda out, a, b, bias: out * 2 if len(out) == 1 else out,
    "N=523": lambda out, a, b, bias: out * 2 if out.shape[1] % 64 else out,
    "torch.float16": lambda out, a, b, bias: out.bfloat16().half() if out.dtype == torch.float16 else out,
    "torch.float32": lambda out, a, b, bias: out.half().float() if out.dtype == torch.float32 else out,
    "bias=True": lambda out, a, b, bias: out if bias is None else out - bias,
}


@pytest.mark.parametrize("name", ["linear", "scaled_mm"])
@pytest.mark.parametrize("case", MISTAKES)
def test_the_self_test_notices_a_mistake_in_one_case(fp4_gpu, monkeypatch, name, case):
    right = getattr(nvfp4, name)
    monkeypatch.setattr(self_test, name, lambda *given: MISTAKES[case](right(*given), *given[:3]))
    passed, detail = getattr(self_test, f"check_{name}")()
    assert not passed and case in detail
