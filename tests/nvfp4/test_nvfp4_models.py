"""Linear, quantize_model and stored weights."""

import copy
import weakref
from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import assert_same_bits, assert_same_quantized, each_format, relative_error
from safetensors.torch import load, load_file, save
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 48, bias=False))


def test_casting_and_moving_leave_the_weights_alone(device):
    layer = nvfp4.Linear.from_linear(nn.Linear(64, 48))
    before = copy.deepcopy(layer.weight)
    for dtype in (torch.float16, torch.float64, torch.bfloat16):
        layer.to(device, dtype)
        assert layer.bias.dtype == dtype
        assert_same_quantized(layer.weight, before)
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
    before = copy.deepcopy(second.weight)
    first.load_state_dict(nvfp4.quantize(torch.randn(48, 64) * 9).state_dict())
    assert_same_quantized(second.weight, before)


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
    assert_same_quantized(layer.weight, nvfp4.quantize(weight))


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


def test_report_names_what_was_left_and_why():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.Linear(64, 256)
    model = nn.ModuleDict(
        {
            "first": shared,
            "again": shared,
            "embedding": nn.Embedding(100, 64),
            "tied": nn.Linear(64, 100),
            "odd": nn.Linear(20, 8),
            "custom": Doubling(16, 16),
            "hooked": nn.Linear(16, 16),
            "wide": nn.Linear(16, 16, dtype=torch.float64),
            "attention": nn.MultiheadAttention(16, 2),
            "lm_head": nn.Linear(16, 16),
            "block": mlp(),
            "block2": mlp(),
        }
    ).eval()
    model.tied.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *_: None)
    report = nvfp4.quantize_model(model, skip="block")
    assert report.converted == ["first", "again", "block2.0", "block2.2"]
    assert model.first is model.again and isinstance(model.first, nvfp4.Linear) and not model.first.training
    reasons = {
        "tied": "shared with embedding.weight",
        "odd": "20 input features",
        "custom": "Doubling",
        "hooked": "hooks",
        "wide": "float64",
        "attention.out_proj": "reads the weight itself",
        "lm_head": "lm_head=True",
        "block.0": "skip='block'",
        "block.2": "skip='block'",
    }
    assert report.skipped.keys() == reasons.keys()
    assert all(reason in report.skipped[name] and reason in str(report) for name, reason in reasons.items())
    assert report.bytes_after < report.bytes_before
    again = nvfp4.quantize_model(model, skip="block", lm_head=True)
    assert again.converted == ["lm_head"] and "already" in again.skipped["first"]


def test_mistakes_change_nothing():
    model = mlp()
    with pytest.raises(ValueError, match="'lm_haed' matches no linear layer"):
        nvfp4.quantize_model(model, skip=["0", "lm_haed"])
    with pytest.raises(TypeError, match=r"Linear\.from_linear"):
        nvfp4.quantize_model(model[0])
    assert type(model[0]) is type(model[2]) is nn.Linear


def test_each_weight_is_freed_before_the_next_is_converted(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    weights, alive = [weakref.ref(layer.weight) for layer in model], []

    def counting(weight):
        alive.append(sum(reference() is not None for reference in weights))
        return nvfp4.quantize(weight)

    monkeypatch.setattr(nvfp4._model, "quantize", counting)
    nvfp4.quantize_model(model)
    assert alive == [4, 3, 2, 1]


@pytest.mark.parametrize("start", ["cuda", "cpu"])
def test_peak_memory(cuda, start):
    model = nn.Sequential(*(nn.Linear(1024, 1024, device=start) for _ in range(8)), nn.LayerNorm(1024))
    layer_bytes, before = model[0].weight.nbytes, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    report = nvfp4.quantize_model(model, device=cuda)
    arriving = report.bytes_after if start == "cpu" else 0
    assert torch.cuda.max_memory_allocated() - before < arriving + 1.1 * layer_bytes
    assert model(torch.randn(2, 1024, device=cuda)).is_cuda


@pytest.mark.parametrize("family", ["T5", "GPT2", "Llama"])
@torch.no_grad()
def test_transformers_models_compute_with_their_dequantized_weights(device, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 128, "num_decoder_layers": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, decoder_start_token_id=0)
    auto = transformers.AutoModelForSeq2SeqLM if family == "T5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).to(device).eval()
    plain = copy.deepcopy(model)
    report = nvfp4.quantize_model(model)
    assert len(report.converted) >= 4 and set(report.skipped) <= {"lm_head"}
    for name in report.converted:
        weight = nvfp4.dequantize(model.get_submodule(name).weight, torch.float32)
        plain.get_submodule(name).weight.copy_(weight.t() if family == "GPT2" else weight)
    tokens = torch.randint(96, (2, 7), device=device)
    assert relative_error(model(tokens, labels=tokens).logits, plain(tokens, labels=tokens).logits) < 1e-4
    assert model.bfloat16().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape[0] == 2
