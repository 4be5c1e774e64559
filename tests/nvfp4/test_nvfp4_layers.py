"""A converted layer: its stored form, and how it stands in for nn.Linear."""

import copy
from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import assert_same_bits, assert_same_quantized, each_format, relative_error
from nvfp4_models import CHECKPOINTS, dequantized_copy, language_model, logits, mlp
from safetensors.torch import load, load_file, save
from torch import nn


def test_casting_and_moving_leave_the_weights_alone(device):
    layer = nvfp4.Linear.from_linear(nn.Linear(64, 48))
    before = copy.deepcopy(layer.quantized)
    for dtype in (torch.float16, torch.float64, torch.bfloat16):
        layer.to(device, dtype)
        assert layer.bias.dtype == layer.weight.dtype == dtype
        assert_same_quantized(layer.quantized, before)
    x = torch.randn(3, 64, dtype=torch.bfloat16, device=device)
    assert_same_bits(layer(x), nvfp4.linear(x, before.to(device), layer.bias))


@pytest.mark.parametrize("on_meta", [False, True])
def test_state_dict_through_safetensors(device, on_meta):
    model = mlp().to(device)
    nvfp4.quantize_model(model)
    with torch.device("meta" if on_meta else "cpu"):
        fresh = mlp()
    nvfp4.quantize_model(fresh)
    fresh.load_state_dict(load(save(model.state_dict())), assign=on_meta)
    x = torch.randn(3, 64, device=device)
    assert_same_bits(fresh.to(device)(x), model(x))


def test_layers_made_under_one_global_scale_load_independently():
    q = nvfp4.quantize(torch.randn(48, 64))
    first, second = (nvfp4.Linear.from_quantized(q.repack(hi_first=True, layout="linear")) for _ in range(2))
    before = copy.deepcopy(second.quantized)
    first.load_state_dict(nvfp4.quantize(torch.randn(48, 64) * 9).state_dict())
    assert_same_quantized(second.quantized, before)


@each_format
def test_a_layer_loads_weights_stored_in_any_format(hi_first, layout):
    weight = torch.randn(
        128, 64
    )  # both layouts have the same shape here, so only the record tells them apart
    q = nvfp4.quantize(weight, None, hi_first, layout)
    stored = load(save(q.state_dict()))
    assert_same_quantized(nvfp4.QuantizedTensor.from_state_dict(stored), q)
    layer = nvfp4.Linear(64, 128, bias=False)
    layer.load_state_dict(stored)
    assert_same_quantized(layer.quantized, nvfp4.quantize(weight))


@each_format
def test_format_1_still_opens(hi_first, layout):
    """The file is a record of what users have stored. Never write it again."""
    stored = load_file(Path(__file__).with_name("format-1.safetensors"))
    q = nvfp4.QuantizedTensor.from_state_dict(stored, f"{layout}.{'hi' if hi_first else 'lo'}.")
    assert_same_bits(nvfp4.dequantize(q, torch.float32), stored["values"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s["nvfp4_format"].add_(2), ValueError, "says format 3.*install a newer"),
        (lambda s: s["nvfp4_format"][:1].add_(1), ValueError, "QuantizedExperts.from_state_dict"),
        (lambda s: s["nvfp4_format"][1:].fill_(7), ValueError, "is damaged"),
        (lambda s: s.pop("nvfp4_format"), ValueError, "lacks nvfp4_format"),
        (lambda s: s.update(nvfp4_scales=s["nvfp4_scales"].half()), TypeError, "never cast"),
        (lambda s: s.update(nvfp4_data=s["nvfp4_data"][:8]), RuntimeError, "size mismatch"),
        (lambda s: s.clear(), RuntimeError, "Missing key"),
    ],
)
def test_damaged_state_is_refused(change, error, message):
    layer = nvfp4.Linear(64, 48)
    state = layer.state_dict()
    change(state)
    with pytest.raises(error, match=message):
        layer.load_state_dict(state)


def test_a_state_dict_from_before_the_notice_still_loads():
    layer, q = nvfp4.Linear(64, 48, bias=False), nvfp4.quantize(torch.randn(48, 64))
    assert layer.state_dict().keys() - q.state_dict().keys() == {"weight"}
    layer.load_state_dict(q.state_dict())
    assert_same_quantized(layer.quantized, q)


def test_even_a_lenient_load_never_leaves_the_wrong_weights():
    plain, converted = mlp(), mlp()
    nvfp4.quantize_model(converted)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        plain.load_state_dict(converted.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"0\.weight is not NVFP4 in the state dict"):
        converted.load_state_dict(plain.state_dict(), strict=False)


@pytest.mark.parametrize("name", ["modelopt-awq", "modelopt-gpt-oss"])
def test_a_state_dict_carries_the_extras(name):
    pytest.importorskip("transformers")
    model = nvfp4.from_pretrained(CHECKPOINTS / name, dtype=torch.float32, activations=True)
    fresh = type(model)(model.config).eval()
    nvfp4.quantize_model(fresh, activations=True)
    without, before = copy.deepcopy(fresh.state_dict()), logits(fresh, 70)
    fresh.load_state_dict(load(save(model.state_dict())))
    assert_same_bits(logits(fresh, 70), logits(model, 70))
    fresh.load_state_dict(without)
    assert_same_bits(logits(fresh, 70), before)


def test_format_1_with_extras_still_opens():
    """The file is a record of what users have stored. Never write it again."""
    stored, layer = load_file(Path(__file__).with_name("format-1-layer.safetensors")), nvfp4.Linear(32, 8)
    x, expected = stored.pop("input"), stored.pop("output")
    layer.load_state_dict(stored)
    layer.quantizes_inputs = True
    assert relative_error(layer(x), expected) < 1e-5


READS = {
    "transposed product": lambda w, x: x @ w.T,
    "linear": lambda w, x: nn.functional.linear(x, w, bias=x[0, :48]),
    "product from the left": lambda w, x: w @ x.T,
    "einsum": lambda w, x: torch.einsum("bk,nk->bn", x, w),
    "joined": lambda w, x: torch.cat([w.data, w.detach()]),
    "part": lambda w, x: nn.functional.linear(x, w[16:]),
    "chunk": lambda w, x: w.chunk(3)[1].view(4, 4, 64).permute(2, 0, 1).sum(0),
    "cast": lambda w, x: w.to(torch.float64).mul_(2),
    "copy": lambda w, x: copy.deepcopy(w).add_(1),
    "list": lambda w, x: torch.tensor(w[3].tolist()),
    "number": lambda w, x: torch.tensor(w[3, 5].item()),
    "source": lambda w, x: torch.empty_like(w).copy_(w),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_computing_with_the_weight(device, read, mode):
    layer, x = nvfp4.Linear.from_linear(nn.Linear(64, 48, device=device)), torch.randn(5, 64, device=device)
    weight, dense = layer.weight, nvfp4.dequantize(layer.weight, torch.float32)
    assert isinstance(layer, nn.Linear) and isinstance(weight, torch.Tensor)
    assert (weight.shape, weight.dtype, weight.device) == (dense.shape, dense.dtype, dense.device)
    with mode():
        assert relative_error(READS[read](layer.weight, x), READS[read](dense, x)) < 1e-6


def test_a_product_with_the_weight_does_not_dequantize_it(monkeypatch):
    layer, x = nvfp4.Linear.from_linear(nn.Linear(64, 48)), torch.randn(2, 5, 64)
    monkeypatch.delattr(type(layer.packed("weight")), "values")
    assert_same_bits(nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    assert_same_bits(x @ layer.weight.T, nvfp4.linear(x, layer.weight))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w[:4].zero_(),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.T.copy_(torch.ones(64, 48)),
        lambda w: setattr(w, "data", torch.ones(48, 64)),
        lambda w: torch.add(w, 1, out=w),
        nn.init.normal_,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_refused_rather_than_lost(write, mode):
    with mode(), pytest.raises(RuntimeError, match="dequantize_model"):
        write(nvfp4.Linear(64, 48).weight)


def test_assigning_a_weight_gives_a_plain_layer():
    layer, weight = nvfp4.Linear(64, 48), nn.Parameter(torch.ones(48, 64))
    with pytest.raises(TypeError, match="Parameter"):
        layer.weight = weight.data
    assert type(layer) is nvfp4.Linear
    layer.weight = weight
    assert (
        type(layer) is nn.Linear
        and layer.weight is weight
        and layer.state_dict().keys() == {"weight", "bias"}
    )


@pytest.mark.parametrize("family", ["t5", "falcon", "gpt2", "qwen3_moe"])
def test_a_model_compiles_whole(device, family):
    model = language_model(family, use_cache=False).to(device)
    nvfp4.quantize_model(model)
    eager = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(logits(model), eager) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_trains_a_lora(device, tmp_path, family, adapter_first):
    peft = pytest.importorskip("peft")
    base = language_model(family).to(device)
    config = peft.LoraConfig(
        r=16, target_modules=["c_attn"] if family == "gpt2" else ["q_proj", "v_proj"], init_lora_weights=False
    )
    if not adapter_first:
        nvfp4.quantize_model(base)
    model = peft.get_peft_model(base, config).eval()
    report = nvfp4.quantize_model(model)
    assert bool(report.converted) == adapter_first and not [
        name for name in report.converted if "lora" in name
    ]

    tokens, plain = torch.randint(64, (2, 9), device=device), dequantized_copy(model)
    for each in (model, plain):
        each(tokens, labels=tokens).loss.backward()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert trained and all("lora_" in name for name in trained)
    for name, parameter in trained.items():
        assert relative_error(parameter.grad, plain.get_parameter(name).grad) < 1e-3
    before = model(tokens, labels=tokens).loss
    torch.optim.SGD(trained.values(), lr=1e-3).step()
    assert model(tokens, labels=tokens).loss < before

    model.save_pretrained(tmp_path)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    with pytest.raises(RuntimeError, match="dequantize_model"):
        model.merge_and_unload()
    adapted = logits(model)
    nvfp4.dequantize_model(model)
    assert relative_error(logits(model.merge_and_unload()), adapted) < 1e-4


def test_experts_that_have_a_lora_are_left():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(language_model("qwen3_moe"), config)
    report = nvfp4.quantize_model(model)
    assert "peft adds a LoRA" in report.skipped["base_model.model.model.layers.0.mlp.experts.base_layer"]
    assert report.converted and logits(model).isfinite().all()


def test_a_model_that_computes_with_its_weights_is_exported():
    model, tokens = language_model("falcon", use_cache=False), torch.arange(9)[None]
    nvfp4.quantize_model(model)
    assert (
        relative_error(torch.export.export(model, (tokens,)).module()(tokens).logits, model(tokens).logits)
        < 1e-5
    )
