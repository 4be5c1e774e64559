"""Exchanging tensors with the real torchao, compressed-tensors and comfy-kitchen, on the CPU."""

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import assert_same_bits, assert_same_quantized, each_format, relative_error


@pytest.fixture
def weight():
    # This shape fills neither the rows nor the columns of its last tile of scales.
    return torch.randn(200, 112) * 0.02


def exact(q):
    return nvfp4.dequantize(q, torch.float32)


@pytest.fixture
def torchao():
    return pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")


def test_swizzle_is_torchaos_to_blocked(torchao, weight):
    linear = nvfp4.quantize(weight, layout="linear").scales
    assert_same_bits(nvfp4.quantize(weight).scales.view(-1), torchao.to_blocked(linear))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("two_levels", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_from_torchao(torchao, weight, swizzled, two_levels, batched):
    weight = torch.randn(2, 128, 112) if batched else weight
    scale = torchao.per_tensor_amax_to_scale(weight.abs().max()) if two_levels else None
    theirs = torchao.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    ours = nvfp4.from_torchao(theirs)
    assert ours.data.data_ptr() == theirs.qdata.data_ptr()
    assert torch.equal(exact(ours), theirs.dequantize())


@each_format
@pytest.mark.parametrize("shape", [(200, 112), (2, 100, 112)], ids=str)
def test_to_torchao(torchao, weight, hi_first, layout, shape):
    ours = nvfp4.quantize(weight.view(shape), None, hi_first, layout)
    theirs = nvfp4.to_torchao(ours, torch.float32)
    assert isinstance(theirs, torchao.NVFP4Tensor)
    assert torch.equal(theirs.dequantize(), exact(ours))
    assert_same_quantized(nvfp4.from_torchao(theirs).repack(hi_first=hi_first, layout=layout), ours)


def test_torchao_tensors_that_cannot_be_read(torchao, weight):
    with pytest.raises(ValueError, match="transposed"):
        nvfp4.from_torchao(torchao.NVFP4Tensor.to_nvfp4(weight).t())
    experts = torchao.NVFP4Tensor.to_nvfp4(weight.view(2, 100, 112), per_tensor_scale=torch.ones(2, 1, 1))
    with pytest.raises(ValueError, match="2 global scales"):
        nvfp4.from_torchao(experts)


@pytest.fixture
def compressed():
    """The package's compressor, and its scheme for NVFP4 weights."""
    package = pytest.importorskip("compressed_tensors")
    scheme = package.quantization.preset_name_to_scheme("NVFP4A16", ["Linear"])
    return package.compressors.NVFP4PackedCompressor, scheme


def test_from_compressed_tensors(compressed, weight):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    compressor, scheme = compressed
    inverse, blocks = generate_gparam(weight.min(), weight.max()), weight.view(200, -1, 16)
    scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, inverse)
    theirs = compressor.compress(
        {"weight": weight, "weight_scale": scales, "weight_global_scale": inverse}, scheme
    )
    ours = nvfp4.from_compressed_tensors({f"mlp.{key}": value for key, value in theirs.items()}, "mlp.")
    assert ours.data.data_ptr() == theirs["weight_packed"].data_ptr()
    torch.testing.assert_close(
        nvfp4.dequantize(ours), compressor.decompress(theirs, scheme)["weight"], atol=0, rtol=2**-7
    )
    assert relative_error(exact(ours), weight) < 0.1


@each_format
def test_to_compressed_tensors(compressed, weight, hi_first, layout):
    compressor, scheme = compressed
    ours = nvfp4.quantize(weight, None, hi_first, layout)
    theirs = nvfp4.to_compressed_tensors(ours)
    assert tuple(theirs) == compressor.compression_param_names(scheme)
    torch.testing.assert_close(
        compressor.decompress(theirs, scheme)["weight"], nvfp4.dequantize(ours), atol=0, rtol=2**-7
    )


@pytest.fixture
def comfy():
    return pytest.importorskip("comfy_kitchen.tensor")


def test_from_comfy_kitchen(comfy, weight):
    theirs = comfy.QuantizedTensor.from_float(weight, "TensorCoreNVFP4Layout")
    assert torch.equal(exact(nvfp4.from_comfy_kitchen(theirs)), theirs.dequantize())
    with pytest.raises(ValueError, match="transposed"):
        nvfp4.from_comfy_kitchen(theirs.t())
    with pytest.raises(ValueError, match="100 columns"):
        nvfp4.from_comfy_kitchen(comfy.QuantizedTensor.from_float(weight[:, :100], "TensorCoreNVFP4Layout"))


@each_format
def test_to_comfy_kitchen(comfy, weight, hi_first, layout):
    ours = nvfp4.quantize(weight, None, hi_first, layout)
    theirs = nvfp4.to_comfy_kitchen(ours, torch.float32)
    assert isinstance(theirs, comfy.QuantizedTensor)
    assert torch.equal(theirs.dequantize(), exact(ours))
    assert_same_quantized(nvfp4.from_comfy_kitchen(theirs).repack(hi_first=hi_first, layout=layout), ours)


def test_one_librarys_tensors_are_not_read_as_anothers(weight):
    q = nvfp4.quantize(weight)
    with pytest.raises(ValueError, match="from_compressed_tensors"):
        nvfp4.QuantizedTensor.from_state_dict(nvfp4.to_compressed_tensors(q))
    with pytest.raises(ValueError, match="weight_packed"):
        nvfp4.from_compressed_tensors(q.state_dict())
    for reader in (nvfp4.from_torchao, nvfp4.from_comfy_kitchen):
        with pytest.raises(TypeError, match="expected"):
            reader(q.data)
    with pytest.raises(TypeError, match="hi_first"):
        nvfp4.QuantizedTensor(q.data, q.scales, q.global_scale)
