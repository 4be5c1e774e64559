"""The conversion kernels, against the reference on the CPU. These need a GPU."""

import os
import shutil
import subprocess
import sys
import threading
from itertools import product
from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4._operations import launch
from hypothesis import given, settings
from hypothesis import strategies as st
from nvfp4_helpers import (
    DTYPES,
    FORMATS,
    assert_same_bits,
    assert_same_quantized,
    each_dtype,
    each_format,
    hard_values,
)
from support import ROOT, NeedsOtherHardware

pytestmark = pytest.mark.usefixtures("cuda")


def check(x, *arguments):
    actual, expected = nvfp4.quantize(x, *arguments), nvfp4.quantize(x.cpu(), *arguments)
    assert_same_quantized(actual, expected)
    assert_same_bits(nvfp4.dequantize(actual, x.dtype), nvfp4.dequantize(expected, x.dtype))


@each_dtype
@pytest.mark.parametrize("g", [None, 1.0, 0.0137, 2.0**-126, 1e-20, 26.0, 3e35])
def test_every_bit_pattern(dtype, g):
    check(hard_values(dtype).cuda(), g)


@each_dtype
@each_format
@pytest.mark.parametrize("g", [1.0, 0.37, 1e-40, 1e36])
def test_every_code_under_every_scale(dtype, hi_first, layout, g):
    every = torch.arange(256, dtype=torch.uint8)
    scales = every[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    q = nvfp4.QuantizedTensor(
        every.repeat(256, 1), scales, torch.tensor(g), hi_first=hi_first, layout="linear"
    )
    q = q.repack(layout=layout)
    assert_same_bits(nvfp4.dequantize(q.to("cuda"), dtype), nvfp4.dequantize(q, dtype))


@each_dtype
@each_format
@pytest.mark.parametrize(
    "shape",
    [(16,), (1, 4096), (129, 80), (3, 5, 7, 48), (1000, 464), (5000, 16), (0, 32), (4, 0), (2, 0, 16)],
    ids=str,
)
def test_shapes(dtype, hi_first, layout, shape):
    check(torch.randn(shape, dtype=dtype, device="cuda"), None, hi_first, layout)


def test_any_shape_at_any_alignment():
    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(
        st.integers(1, 300),
        st.integers(1, 70),
        st.integers(0, 8),
        st.sampled_from(DTYPES),
        st.sampled_from(FORMATS),
    )
    def run(rows, blocks, offset, dtype, storage_format):
        storage = torch.randn(offset + rows * blocks * 16, dtype=dtype, device="cuda")
        check(storage[offset:].view(rows, -1), None, *storage_format)

    run()


@each_dtype
def test_strided(dtype):
    x = torch.randn(96, 160, dtype=dtype, device="cuda")
    for view in (x.t(), x[:, 3:67], x[::2, ::2], x[:1].expand(5, -1), x.view(4, 24, 160).transpose(0, 1)):
        check(view)
        assert_same_bits(nvfp4.global_scale(view), nvfp4.global_scale(view.cpu()))


@each_dtype
@each_format
@pytest.mark.parametrize("shape", [(2, 16), (33, 144), (129, 80), (1000, 2064)], ids=str)
def test_transposed(dtype, hi_first, layout, shape):
    check(torch.randn(shape[::-1], dtype=dtype, device="cuda").t(), None, hi_first, layout)


@each_dtype
@pytest.mark.parametrize("count", [1, 5, 23, 4099, 70_001, 9_000_003])
def test_global_scale_sees_both_ends_and_nothing_beyond(dtype, count):
    for offset in (1, 3, 8):
        for peak in (0, count // 2, count - 1):
            storage = torch.full((count + 24,), 9999.0, dtype=dtype, device="cuda")
            x = storage[offset : offset + count].fill_(1.0)
            x[peak] = -42.0
            assert nvfp4.global_scale(x) == 42 / 2688


@each_dtype
@pytest.mark.parametrize("rows", [9, 129, 263, 300, 1051, 1100])
def test_a_grid_that_cooperates_sees_both_ends_and_nothing_beyond(dtype, rows):
    for offset, peak in [(0, 0), (1, -1), (8, rows * 2000)]:
        storage = torch.full((rows * 4112 + 24,), 9999.0, dtype=dtype, device="cuda")
        x = storage[offset:][: rows * 4112].normal_()
        x[peak], x[77], x[-99] = -42.0, float("inf"), float("nan")
        assert nvfp4.quantize(x.view(rows, -1)).global_scale == 42 / 2688
    check(x.view(rows, -1))


def test_grids_cooperate_on_many_streams_at_once():
    inputs = [torch.randn(1024, 4096, device="cuda").mul_(10**each) for each in range(8)]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for x, stream in list(zip(inputs, streams, strict=True)) * 20:
        with torch.cuda.stream(stream):
            results.append(nvfp4.quantize(x))
    torch.cuda.synchronize()
    for x, q in zip(inputs * 20, results, strict=True):
        assert_same_quantized(q, nvfp4.quantize(x, nvfp4.global_scale(x)))


def test_a_context_with_too_few_multiprocessors_to_cooperate():
    program = """
import torch, cudaarch_nvfp4 as nvfp4
from torch.cuda.green_contexts import GreenContext
x = torch.randn(1024, 4096, device="cuda")
expected = nvfp4.quantize(x).data.cpu()
(context := GreenContext.create(num_sms=8, device_id=0)).set_context()
assert torch.equal(nvfp4.quantize(x).data.cpu(), expected)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=context.Stream()):
    q = nvfp4.quantize(x)
graph.replay()
assert torch.equal(q.data.cpu(), expected)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False, timeout=60).returncode == 0


def test_products_in_a_context_with_too_few_multiprocessors_for_their_clusters():
    program = """
import torch, cudaarch_nvfp4 as nvfp4
from torch.cuda.green_contexts import GreenContext
q = nvfp4.quantize(torch.randn(256, 16384, device="cuda"))
inputs = [torch.randn(rows, 16384, dtype=torch.bfloat16, device="cuda") for rows in (1, 64, 128)]
expected = [nvfp4.linear(x, q).cpu() for x in inputs]
(context := GreenContext.create(num_sms=8, device_id=0)).set_context()
torch.testing.assert_close([nvfp4.linear(x, q).cpu() for x in inputs], expected, rtol=0.01, atol=0.01)
print("eager", flush=True)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=context.Stream()):
    results = [nvfp4.linear(x, q) for x in inputs]
graph.replay()
torch.testing.assert_close([each.cpu() for each in results], expected, rtol=0.01, atol=0.01)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False, timeout=60).returncode == 0


def test_a_repeated_call_is_not_confused_with_a_similar_one():
    x, g = torch.randn(64, 64, device="cuda"), torch.tensor(0.01, device="cuda")
    inputs = [x, x.t(), x.half(), torch.randn(64, 128, device="cuda")[:, ::2], x * 2]
    for _ in range(3):
        for each, scale in product(inputs, [g, g.double(), g * 3, g.cpu(), g.view(1)]):
            assert_same_quantized(nvfp4.quantize(each, scale), nvfp4.quantize(each.cpu(), scale.cpu()))
        assert nvfp4.quantize(x.clone().requires_grad_(), g).requires_grad
        with pytest.raises(TypeError, match="hi_first must be"):
            nvfp4.quantize(x, g, 0)


def test_misaligned_codes():
    q = nvfp4.quantize(torch.randn(8, 64, device="cuda"))
    data = torch.cat([q.data.new_zeros(1), q.data.view(-1)])[1:].view_as(q.data)
    moved = nvfp4.QuantizedTensor(data, q.scales, q.global_scale, hi_first=False, layout="swizzled")
    assert_same_bits(nvfp4.dequantize(moved), nvfp4.dequantize(q))


@pytest.mark.parametrize("shape", [(1, 16), (127, 80), (128, 48), (130, 4096 + 16), (601, 4112)], ids=str)
def test_padding_is_written_in_a_dirty_buffer(shape, monkeypatch):
    buffers = []

    def dirty(sizes, strides, dtype):
        buffers.append(torch.empty_strided(sizes, strides, dtype=dtype, device="cuda"))
        buffers[-1].view(-1).view(torch.uint8).fill_(0x7F)
        return buffers[-1]

    x = torch.randn(shape)
    monkeypatch.setattr(launch, "allocator", lambda device: dirty)
    monkeypatch.setattr(launch, "quantizer", launch.quantizer.__wrapped__)
    q = nvfp4.quantize(x.cuda())
    assert any(buffer is q.scales for buffer in buffers)
    assert_same_quantized(q, nvfp4.quantize(x))


@pytest.mark.parametrize("g", [0.0, -1.0, 1e-40, float("inf"), float("nan")])
def test_a_bad_scale_on_the_device_poisons_all_but_zeros(g):
    x = torch.stack([torch.zeros(16), torch.ones(16)])
    q = nvfp4.quantize(x.cuda(), torch.tensor(g, device="cuda"), layout="linear")
    assert q.scales.view(torch.uint8).tolist() == [[0], [0x7F]]
    assert_same_quantized(q, nvfp4.reference.quantize(x, torch.tensor(g), layout="linear"))


@pytest.mark.parametrize(("rows", "cols"), [((1 << 20) + 3, 4096 + 16), (1, (1 << 32) + 48)])
def test_more_than_2_to_the_32_elements(rows, cols):
    if torch.cuda.get_device_properties().total_memory < 40e9:
        raise NeedsOtherHardware("needs a GPU with 40 GB of memory")
    torch.cuda.empty_cache()
    layout = "swizzled" if rows > 1 else "linear"
    x = torch.randn(rows, cols, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 42.0
    q = nvfp4.quantize(x, layout=layout)
    assert q.global_scale == 42 / 2688
    assert_same_quantized(q, nvfp4.reference.quantize(x, q.global_scale, layout=layout))
    if rows > 1:
        assert_same_quantized(nvfp4.quantize(x.t().contiguous().t()), q)
    del x
    assert torch.equal(nvfp4.dequantize(q), nvfp4.reference.dequantize(q))


def test_the_kernels_under_test_are_those_of_the_working_tree(built_kernels):
    assert Path(nvfp4.__file__).is_relative_to(ROOT / "kernels")
    assert launch.plans_for(0)._library["clear"].file.is_relative_to(built_kernels)


def every_operation(x):
    q = nvfp4.quantize(x)
    scales = (0.01, torch.tensor(0.01), nvfp4.global_scale(x))
    given_scales = [nvfp4.dequantize(nvfp4.quantize(x, scale)) for scale in scales]
    experts, ids = nvfp4.quantize_experts(x.view(4, -1, x.shape[1])), x[:, :4].topk(2).indices
    routed = [nvfp4.routed_linear(x[:tokens], experts, ids[:tokens]) for tokens in (1, None)]
    return [nvfp4.dequantize(q), nvfp4.linear(x[:3], q), nvfp4.linear(x, q), *routed, *given_scales]


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def test_work_is_queued_on_the_current_stream_without_waiting():
    source = torch.randn(512, 512, dtype=torch.bfloat16, device="cuda")
    expected = every_operation(source)
    x = torch.zeros_like(source)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        # This fills the stream's memory pool, since a later cudaMalloc could wait for the GPU.
        every_operation(x)
        torch.cuda._sleep(1 << 30)
        x.copy_(source)
        actual = every_operation(x)
        assert not stream.query()
    stream.synchronize()
    assert_all_same(actual, expected)


@pytest.mark.parametrize("rows", [16, 512])
def test_cuda_graph_follows_new_input(rows):
    x = torch.full((rows, 512), 100.0, dtype=torch.bfloat16, device="cuda")
    every_operation(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = every_operation(x)
    graph.replay()
    x.normal_()
    graph.replay()
    assert_all_same(actual, every_operation(x))


def test_the_first_call_may_be_inside_a_capture():
    program = """
import torch, cudaarch_nvfp4 as nvfp4
assert not torch.cuda.is_initialized()
x = torch.ones(40, 4096, dtype=torch.bfloat16, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out, product = nvfp4.dequantize(nvfp4.quantize(x)), nvfp4.linear(x, nvfp4.quantize(x))
graph.replay()
assert torch.equal(out, x) and (product == 4096).all()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.filterwarnings("error")
def test_from_a_new_thread():
    x, results = torch.randn(256, 256, dtype=torch.float16, device="cuda"), []
    thread = threading.Thread(target=lambda: results.extend(every_operation(x)))
    thread.start()
    thread.join()
    assert_all_same(results, every_operation(x))


def test_the_tensors_device_is_used_and_the_current_one_kept():
    if torch.cuda.device_count() < 2:
        raise NeedsOtherHardware("needs two GPUs")
    x = torch.randn(256, 256, dtype=torch.float16)
    actual = every_operation(x.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert actual[0].device.index == 1
    assert_same_bits(actual[0], every_operation(x.to("cuda:0"))[0])


def sanitize(tool, *arguments):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    program = [sys.executable, Path(__file__).with_name("nvfp4_exercise.py"), *arguments]
    # Without torch's memory pool each tensor is an allocation, whose ends the sanitizer knows.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", *program]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool):
    # In hopper.cu one lane releases a stage for its whole warp, after __syncwarp. racecheck reports the other
    # lanes' reads as racing with the next bulk copy, so that kernel is left out of this one check.
    done = sanitize(tool, *(["--portable"] if tool == "racecheck" else []))
    assert done.returncode == 0 and "0 errors" in done.stdout, done.stdout[:3000] + done.stderr


def test_compute_sanitizer_would_see_an_overrun():
    assert "Invalid __global__ read" in sanitize("memcheck", "--overrun").stdout


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
def test_memory_is_the_outputs_alone(offset, transposed):
    def requested(operation, argument):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = operation(argument)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == result.nbytes
        return result

    x = torch.randn(offset + 1008 * 1024, dtype=torch.bfloat16, device="cuda")[offset:].view(1008, 1024)
    x = x.t() if transposed else x
    requested(nvfp4.global_scale, x)
    requested(nvfp4.dequantize, requested(nvfp4.quantize, x))
