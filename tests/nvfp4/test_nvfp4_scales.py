"""Scales that come from other libraries, or from stored state, are checked."""

import math
from dataclasses import replace

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import assert_same_bits, assert_same_quantized, each_format
from torch._subclasses.fake_tensor import FakeTensorMode


def through_torchao(q):
    pytest.importorskip("torchao")
    return nvfp4.from_torchao(nvfp4.to_torchao(q))


def through_comfy_kitchen(q):
    pytest.importorskip("comfy_kitchen")
    return nvfp4.from_comfy_kitchen(nvfp4.to_comfy_kitchen(q))


def through_compressed_tensors(q):
    return nvfp4.from_compressed_tensors(nvfp4.to_compressed_tensors(q, "mlp."), "mlp.")


def through_state_dict(q):
    return nvfp4.QuantizedTensor.from_state_dict(q.state_dict("mlp."), "mlp.")


def through_a_model(q):
    model = torch.nn.ModuleDict({"mlp": nvfp4.Linear(*q.shape[::-1], bias=False, device=q.device)})
    model.load_state_dict(q.state_dict("mlp."))
    return model.mlp.quantized


def through_a_layer(q):
    return nvfp4.Linear.from_quantized(q).quantized


# Each way to read weights has its names for the block scales and for the global scale.
FOREIGN = {
    through_torchao: ("tensor.scale", "tensor.per_tensor_scale"),
    through_comfy_kitchen: ("tensor.params.block_scale", "tensor.params.scale"),
    through_compressed_tensors: ("mlp.weight_scale", "mlp.weight_global_scale"),
}
OURS = {
    through_state_dict: ("mlp.nvfp4_scales", "mlp.nvfp4_global_scale"),
    through_a_model: ("mlp.nvfp4_scales", "mlp.nvfp4_global_scale"),
    through_a_layer: ("weight.scales", "weight.global_scale"),
}
KEYS = FOREIGN | OURS
each_reader = pytest.mark.parametrize("read", KEYS)
BAD_SCALES = [0.0, -0.0, -1.0, math.inf, -math.inf, math.nan]


def weights(device="cpu", g=None, byte=None):
    q = nvfp4.quantize(torch.randn(20, 96, device=device), layout="linear")
    if byte is not None:
        q.scales.view(torch.uint8)[19, 5] = byte
    return (q if g is None else replace(q, global_scale=torch.tensor(g, device=device))).repack(
        layout="swizzled"
    )


@each_reader
def test_a_bad_global_scale_is_named(read):
    for g in BAD_SCALES:
        with pytest.raises(ValueError, match=f"{KEYS[read][1]} gives .* must be positive and finite"):
            read(weights(g=g))
    with pytest.raises(ValueError, match=f"{KEYS[read][1]} gives .* overflows"):
        read(weights(g=1e37))


@each_reader
def test_a_bad_block_scale_is_named(read):
    for byte in (0x7F, 0xFF, 0x81, 0xFE):
        with pytest.raises(ValueError, match=f"{KEYS[read][0]} is NaN or negative for 1 of 120 blocks"):
            read(weights(byte=byte))


@each_reader
def test_any_global_scale_gives_zeros_where_all_codes_are_zero(read):
    for g in BAD_SCALES:
        q = weights(g=g)
        q.data.bitwise_and_(0x88)
        assert not nvfp4.linear(torch.ones(96), read(q)).any()
        q.data[19, 47] = 0x10
        with pytest.raises(ValueError, match="must be positive"):
            read(q)


@pytest.mark.parametrize("read", FOREIGN)
def test_an_empty_expert_may_have_nan_block_scales(read):
    q = weights(g=0.0, byte=0xFF)
    q.data.zero_()
    assert not nvfp4.dequantize(read(q)).any()


@each_reader
def test_negative_zero_is_a_zero_scale(read):
    q = weights(g=0.25, byte=0x80)
    assert torch.equal(nvfp4.dequantize(read(q)), nvfp4.dequantize(q))


@pytest.mark.parametrize("read", [through_torchao, through_comfy_kitchen, *OURS])
def test_nan_in_the_padding_is_cleared(read):
    q = weights()
    real = nvfp4.quantize(torch.ones(q.shape)).scales.view(torch.uint8) != 0
    dirty = replace(q, scales=torch.where(real, q.scales.view(torch.uint8), 0xFF).view(q.scales.dtype))
    assert_same_quantized(read(dirty).repack(hi_first=False), q)


@pytest.mark.parametrize("read", OURS)
@each_format
def test_whatever_quantize_writes_opens_again(read, hi_first, layout):
    x = torch.randn(4, 32)
    x[1, 20], x[2, 0], x[3] = math.nan, math.inf, 0
    huge, empty = torch.full((1, 16), torch.finfo(torch.float32).max), torch.ones(0, 16)
    written = [nvfp4.quantize(each, None, hi_first, layout) for each in (x, x * 0, x * 1e-42, huge, empty)]
    written += [nvfp4.quantize(huge, g, hi_first, layout) for g in (2.0**-126, 3e38)]
    # The kernel writes this when it is given a bad scale in GPU memory.
    written += [nvfp4.reference.quantize(x, torch.tensor(g), hi_first, layout) for g in (0.0, 1e-40)]
    for q in written:
        assert_same_bits(nvfp4.dequantize(read(q), torch.float32), nvfp4.dequantize(q, torch.float32))
    for g in BAD_SCALES:
        q = nvfp4.reference.quantize(x, torch.tensor(g), hi_first, layout)
        assert nvfp4.dequantize(read(q)).isnan().all(dim=1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("read", FOREIGN)
def test_another_librarys_nan_block_is_refused_even_with_zero_codes(read):
    x = torch.ones(16, 32)
    x[0, 0] = math.nan
    with pytest.raises(ValueError, match="NaN or negative for 1 of 32"):
        read(nvfp4.quantize(x))


@each_reader
def test_meta_tensors_are_read(read):
    assert read(weights().to("meta")).shape == (20, 96)


def test_fake_tensors_are_read():
    with FakeTensorMode():
        q = through_compressed_tensors(nvfp4.quantize(torch.empty(20, 96)))
    assert through_a_layer(q).shape == (20, 96)


def test_reading_compiles_without_graph_breaks():
    def decode(state):
        return nvfp4.dequantize(nvfp4.from_compressed_tensors(state))

    state = nvfp4.to_compressed_tensors(weights())
    assert_same_bits(torch.compile(decode, fullgraph=True, backend="aot_eager")(state), decode(state))


@pytest.mark.parametrize("read", [through_compressed_tensors, *OURS])
def test_scales_on_a_gpu_are_checked(cuda, read):
    q = weights(cuda, g=0.25)
    assert_same_bits(nvfp4.dequantize(read(q)), nvfp4.dequantize(q))
    for damaged, key in zip((weights(cuda, byte=0x7F), weights(cuda, g=0.0)), KEYS[read], strict=True):
        with pytest.raises(ValueError, match=key):
            read(damaged)


def test_reading_does_not_break_a_capture(cuda):
    q = weights(cuda, g=0.25)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = nvfp4.dequantize(through_compressed_tensors(q))
    graph.replay()
    assert_same_bits(out, nvfp4.dequantize(q))
