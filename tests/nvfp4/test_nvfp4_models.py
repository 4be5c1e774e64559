"""quantize_model: what it converts, what it leaves and what it reports."""

import copy
import weakref

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4._models import conversion, progress
from nvfp4_helpers import assert_same_bits, assert_same_quantized, relative_error
from nvfp4_models import dequantized_copy, language_model, logits, mlp, packed_layers
from support import ROOT, python
from torch import nn


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_report_names_what_was_left_and_why():
    shared = nn.Linear(64, 256)
    model = nn.ModuleDict(
        {
            "first": shared,
            "again": shared,
            "embedding": nn.Embedding(100, 64),
            "tied": nn.Linear(64, 100),
            "odd": nn.Linear(20, 8),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
            "wide": nn.Linear(16, 16, dtype=torch.float64),
            "moe": nn.ModuleDict({"gate": nn.Linear(16, 4), "experts": nn.ModuleList([nn.Linear(16, 16)])}),
            "gate": nn.Linear(16, 16),
            "lm_head": nn.Linear(16, 16),
            "block": mlp(),
            "block2": mlp(),
            "convolution": nn.Conv2d(32, 32, 3),
        }
    ).eval()
    model.tied.weight = model.embedding.weight
    report = nvfp4.quantize_model(model, skip="block")
    assert report.converted == ["first", "again", "moe.experts.0", "gate", "block2.0", "block2.2"]
    assert model.first is model.again and type(model.first) is nvfp4.Linear and not model.first.training
    reasons = {
        "tied": "shared with embedding.weight",
        "odd": "20 input features",
        "normed": "not a parameter",
        "wide": "float64",
        "moe.gate": "router",
        "lm_head": "lm_head=True",
        "block.0": "skip='block'",
        "block.2": "skip='block'",
    }
    assert report.skipped.keys() == reasons.keys()
    assert all(reason in report.skipped[name] and reason in str(report) for name, reason in reasons.items())
    assert report.bytes_converted == 4 * (64 * 256 + 2 * 16 * 16 + 64 * 160 + 160 * 48)
    assert f"{report.bytes_converted / report.bytes_before:.1%}" in str(report)
    assert {"embedding.weight", "block.0.weight", "convolution.weight"} <= report.large_tensors_left.keys()
    assert "convolution.weight" in str(report) and not [
        key for key in report.large_tensors_left if "nvfp4" in key
    ]
    again = nvfp4.quantize_model(model, skip="block", lm_head=True)
    assert again.converted == ["lm_head"] and "already" in again.skipped["first"]


def test_include_overrides_a_caution_only_for_a_layer_that_it_names():
    model = language_model("t5")
    report = nvfp4.quantize_model(model, include=["encoder", "decoder.*.wo"], skip="SelfAttention")
    assert report.converted == ["encoder.block.0.layer.1.DenseReluDense.wi"]
    assert "_keep_in_fp32_modules" in report.skipped["encoder.block.0.layer.1.DenseReluDense.wo"]
    assert len(nvfp4.quantize_model(model, include="wo").converted) == 2


def test_mistakes_change_nothing():
    model = mlp()
    for options, error, message in [
        ({"skip": ["0", "lm_haed"]}, ValueError, "skip='lm_haed' matches no layer"),
        ({"include": "attn"}, ValueError, "include='attn' matches no layer"),
        ({"include": [nn.Linear]}, TypeError, "names or shell patterns"),
        ({"calibration": []}, ValueError, "at least one batch"),
        ({"calibration": ["some text"]}, TypeError, "not text"),
        ({"calibration": [torch.ones(3, 5)]}, RuntimeError, "cannot be multiplied"),
        ({"activations": "nvfp4"}, TypeError, "True, False or None"),
        ({"device": "cuda:99"}, RuntimeError, "cuda:99"),
    ]:
        with pytest.raises(error, match=message):
            nvfp4.quantize_model(model, **options)
    with pytest.raises(TypeError, match=r"Linear\.from_linear"):
        nvfp4.quantize_model(model[0])
    assert (
        type(model[0]) is type(model[2]) is nn.Linear and model.training and not model[0]._forward_pre_hooks
    )


def test_subclasses_and_hooks_keep_their_behaviour(device):
    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(Doubling(32, 32), nn.Linear(32, 32), encoder).to(device).eval()
    model[1].register_forward_hook(lambda module, inputs, output: output.tanh())
    plain, x = copy.deepcopy(model), torch.randn(2, 3, 32, device=device)
    report = nvfp4.quantize_model(model)
    assert (
        len(report.converted) == 5 and isinstance(model[0], Doubling) and isinstance(model[0], nvfp4.Linear)
    )
    with torch.no_grad():
        for name in report.converted:
            plain.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
        assert relative_error(model(x), plain(x)) < 1e-4


def test_each_weight_is_freed_before_the_next_is_converted(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    weights, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []

    def counting(*arguments):
        alive.append(sum(reference() is not None for reference in weights))
        return nvfp4.quantize_by_search(*arguments)

    monkeypatch.setattr(conversion, "quantize_by_search", counting)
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


@pytest.mark.parametrize(
    "family", ["t5", "gpt2", "llama", "falcon", "mamba", "rwkv", "qwen3_moe", "gpt_oss", "llama4_text"]
)
@torch.no_grad()
def test_transformers_models_compute_with_their_dequantized_weights(device, family):
    model = language_model(family).to(device)
    plain = copy.deepcopy(model)
    report = nvfp4.quantize_model(model)
    assert report.share_converted > 0.3
    for name in report.converted:
        for parameter in model.get_submodule(name).packed_names():
            original, rounded = (
                plain.get_parameter(f"{name}.{parameter}"),
                getattr(model.get_submodule(name), parameter),
            )
            assert 0.05 < relative_error(rounded, original) < 0.09
            original.copy_(rounded)
    assert relative_error(logits(model), logits(plain)) < 1e-4
    tokens = torch.randint(64, (2, 7), device=device)
    assert model.bfloat16().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape[0] == 2


def test_a_large_mixture_of_experts_on_the_meta_device():
    sizes = {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    sizes |= {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "vocab_size": 151936}
    with torch.device("meta"):
        model = language_model("qwen3_moe", **sizes, dtype=torch.bfloat16)
    report = nvfp4.quantize_model(model)
    assert report.bytes_before > 61e9 and report.bytes_after < 20e9 and report.share_converted > 0.97
    assert report.large_tensors_left.keys() == {"model.embed_tokens.weight", "lm_head.weight"}


def test_without_the_search_the_weights_are_those_of_quantize(device):
    model = mlp().to(device)
    expected = nvfp4.quantize(model[0].weight.detach())
    nvfp4.quantize_model(model, search=False)
    assert_same_quantized(model[0].quantized, expected)


def test_a_far_smaller_sibling_keeps_its_accuracy():
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in "abc"})
    with torch.no_grad():
        model.b.weight.mul_(2e-3)
        model.c.weight.mul_(1e-6)
    plain = copy.deepcopy(model)
    nvfp4.quantize_model(model)
    assert model.a.quantized.global_scale == model.b.quantized.global_scale
    assert all(relative_error(model[name].weight, plain[name].weight) < 0.09 for name in model)


@pytest.mark.parametrize(
    "as_given",
    [lambda x, model: x, lambda x, model: [(each,) for each in x], lambda x, model: lambda: model(x)],
)
def test_calibration_lowers_the_error_for_such_inputs(device, as_given):
    model = nn.Sequential(nn.Dropout(), nn.Linear(256, 64)).to(device)
    x = (torch.randn(2, 3, 200, 256) * torch.randn(256).mul(1.5).exp()).to(device)
    exact, plain = model[1](x[1]), copy.deepcopy(model)
    nvfp4.quantize_model(plain)
    nvfp4.quantize_model(model, calibration=as_given(x[0], model), activations=True)
    assert model.training and model[1].packed("weight").input_scale == nvfp4.global_scale(x[0])
    model[1].quantizes_inputs = False
    assert relative_error(model[1](x[1]), exact) < 0.8 * relative_error(plain[1](x[1]), exact)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_calibration_reaches_both_projections_of_each_expert(family):
    model = language_model(family)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.normal_().mul_(1.5).exp_()
    plain, uncalibrated = copy.deepcopy(model), copy.deepcopy(model)
    (name,) = nvfp4.quantize_model(uncalibrated, include="experts").converted
    nvfp4.quantize_model(model, include="experts", calibration=[{"input_ids": torch.randint(64, (4, 64))}])
    for projection in ("gate_up_proj", "down_proj"):
        with_it, without = (getattr(each.get_submodule(name), projection) for each in (model, uncalibrated))
        assert (with_it != without).flatten(1).any(dim=1).sum() >= 3
    errors = [relative_error(logits(each, 64), logits(plain, 64)) for each in (model, uncalibrated)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("place", ["disk", "cpu"])
def test_a_model_that_accelerate_has_offloaded(device, tmp_path, family, offload_buffers, place):
    accelerate = pytest.importorskip("accelerate")
    model, calibration = language_model(family), [torch.randint(64, (2, 9))]
    plain = copy.deepcopy(model).to(device)
    report = nvfp4.quantize_model(plain, calibration=calibration)
    if place == "cpu":
        accelerate.cpu_offload(model, device, offload_buffers=offload_buffers)
    else:
        places = {
            name: 0 if device == "cuda" else "cpu"
            for name in ("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb")
        }
        accelerate.dispatch_model(
            model,
            places | {"model.layers": "disk"},
            offload_dir=tmp_path / "offload",
            offload_buffers=offload_buffers,
        )
    with pytest.raises(ValueError, match="leave out device"):
        nvfp4.quantize_model(model, device=device)
    assert nvfp4.quantize_model(model, calibration=calibration).converted == report.converted
    tokens = calibration[0].to(device)
    assert_same_bits(model(tokens).logits, plain(tokens).logits)
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(nvfp4.from_pretrained(tmp_path / "saved", device=device)), logits(plain))
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same_bits(logits(model.to(device)), logits(plain))


@torch.no_grad()
def test_flux_fuses_its_projections_afterwards():
    diffusers = pytest.importorskip("diffusers")
    sizes = {
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "pooled_projection_dim": 32,
    }
    model = diffusers.FluxTransformer2DModel(
        1, 16, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6), **sizes
    )
    inputs = (
        torch.randn(1, 4, 16),
        torch.randn(1, 3, 32),
        torch.randn(1, 32),
        torch.ones(1),
        torch.rand(4, 3),
        torch.rand(3, 3),
    )
    nvfp4.quantize_model(model)
    expected = dequantized_copy(model)(*inputs).sample
    model.fuse_qkv_projections()
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert packed_layers(model) and relative_error(model(*inputs).sample, expected) < 1e-4


def test_only_a_long_conversion_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 1e6)
    nvfp4.quantize_model(mlp())
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    nvfp4.quantize_model(mlp())
    assert "2/2" in capsys.readouterr().err


def test_the_model_libraries_are_optional():
    script = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "diffusers", "accelerate", "huggingface_hub", "peft"]))
import torch, cudaarch_nvfp4 as nvfp4
print(nvfp4.quantize_model(torch.nn.Sequential(torch.nn.Linear(16, 4))).converted)
"""
    assert python("-c", script, cwd=ROOT / "kernels").succeeded().out == "['0']\n"
