"""save_pretrained of converted models: what it writes, and what each reader makes of that."""

import copy
import json

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import assert_same_bits, relative_error
from nvfp4_models import CHECKPOINTS, language_model, logits, packed_layers
from safetensors.torch import load_file

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*cannot run on packed")


def saved(folder):
    tensors = {}
    for path in folder.glob("model*.safetensors"):
        tensors |= load_file(path)
    return tensors, json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "t5", "falcon", "qwen3_moe", "mixtral", "gpt_oss", "llama4_text"]
)
def test_a_saved_model_comes_back_with_the_same_bits(device, tmp_path, family):
    model = language_model(family, tie_word_embeddings=True).to(device)
    report = nvfp4.quantize_model(model)
    before = logits(model)
    model.save_pretrained(tmp_path, max_shard_size=10_000)
    loaded = nvfp4.from_pretrained(tmp_path, device=device)
    assert packed_layers(loaded) == report.converted
    assert_same_bits(logits(loaded), before)
    assert_same_bits(logits(model), before)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "llama4"])
def test_llmcompressors_tensors_are_written_again(tmp_path, name):
    source = CHECKPOINTS / f"compressed-tensors-{name}"
    nvfp4.from_pretrained(source).save_pretrained(tmp_path)
    (ours, our_config), (theirs, their_config) = saved(tmp_path), saved(source)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        if key.endswith("global_scale"):
            torch.testing.assert_close(ours[key], tensor, atol=0, rtol=2**-22)
        else:
            assert_same_bits(ours[key], tensor)
    ours, theirs = (config["quantization_config"] for config in (our_config, their_config))
    assert set(ours.pop("ignore")) >= set(theirs["ignore"])
    for key, value in ours.pop("config_groups")["group_0"].items():
        known = theirs["config_groups"]["group_0"][key]
        assert value.items() <= known.items() if isinstance(value, dict) else value == known
    assert ours.items() <= theirs.items()


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("activations", [False, True])
def test_transformers_reads_a_dense_model(tmp_path, family, activations):
    pytest.importorskip("compressed_tensors")
    model = language_model(family, tie_word_embeddings=True).bfloat16()
    tokens = torch.randint(64, (4, 70))
    nvfp4.quantize_model(
        model, "*o_proj" if family == "llama" else (), calibration=[tokens], activations=activations
    )
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    error = relative_error(logits(theirs, 70), logits(model, 70))
    # In bf16 the two round some activations to different codes.
    assert error < (0.25 if activations else 0.03)
    for name in packed_layers(model):
        assert relative_error(theirs.get_submodule(name).weight, model.get_submodule(name).weight) < 2**-7
        assert hasattr(theirs.get_submodule(name), "input_global_scale") == activations


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gpt_oss"])
def test_transformers_refuses_what_it_would_read_wrongly(tmp_path, family):
    model = language_model(family)
    nvfp4.quantize_model(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Load it with cudaarch_nvfp4\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_transformers_still_drops_the_global_scale_of_experts():
    """When this fails, checkpoints with experts need no longer stop it."""
    pytest.importorskip("compressed_tensors")
    source = CHECKPOINTS / "compressed-tensors-qwen3-moe"
    theirs, ours = transformers.AutoModelForCausalLM.from_pretrained(source), nvfp4.from_pretrained(source)
    assert relative_error(*(model.model.layers[0].mlp.experts.down_proj for model in (theirs, ours))) > 100


def test_a_model_of_which_only_a_part_was_converted(tmp_path):
    """The outer model's own save_pretrained writes its state dict."""
    model = language_model("llama")
    nvfp4.quantize_model(model.model.layers[0].mlp)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_bits(logits(nvfp4.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("share_scales", [True, False])
@pytest.mark.filterwarnings("ignore:.*vLLM would compute")
def test_layers_that_a_family_publishes_as_one(tmp_path, share_scales):
    """DINOv2 joins gate and up, which is possible only under one global scale."""
    config = transformers.Dinov2Config(
        hidden_size=48, num_hidden_layers=1, num_attention_heads=2, image_size=28, use_swiglu_ffn=True
    )
    model, pixels = transformers.Dinov2Model(config).eval(), torch.randn(1, 3, 28, 28)
    report = nvfp4.quantize_model(model, share_scales=share_scales)
    model.save_pretrained(tmp_path)
    has_halves = any(name.endswith("up_proj") for name in report.converted)
    assert any("weights_in" in key for key in saved(tmp_path)[0]) == (share_scales or not has_halves)
    loaded = nvfp4.from_pretrained(tmp_path)
    assert packed_layers(loaded) == report.converted
    assert_same_bits(loaded(pixels).last_hidden_state, model(pixels).last_hidden_state)


@pytest.mark.filterwarnings("error:.*vLLM would compute")
def test_what_vllm_needs(tmp_path):
    model = language_model("mixtral")
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.mul_(20)
        model.model.layers[0].self_attn.v_proj.weight.zero_()
    unshared = copy.deepcopy(model)
    nvfp4.quantize_model(model, calibration=[torch.tensor([[5]])], activations=True)
    model.save_pretrained(tmp_path)
    tensors, config = saved(tmp_path)
    layer = "model.layers.0"
    groups = [[f"{layer}.self_attn.{name}_proj" for name in "qkv"]]
    groups += [
        [f"{layer}.block_sparse_moe.experts.{expert}.{name}" for name in ("w1", "w3")] for expert in range(4)
    ]
    for group in groups:
        for scale in ("weight_global_scale", "input_global_scale"):
            assert len({float(tensors[f"{name}.{scale}"]) for name in group}) == 1
    assert {f"{layer}.block_sparse_moe.gate", "lm_head"} <= set(config["quantization_config"]["ignore"])
    assert not [key for key in tensors if "nvfp4" in key]

    nvfp4.quantize_model(unshared, share_scales=False, lm_head=True)
    with pytest.warns(UserWarning, match="q_proj, k_proj, v_proj of .* differ"):
        unshared.save_pretrained(tmp_path)
    assert saved(tmp_path)[1]["quantization_config"]["config_groups"]["group_0"]["targets"] == [
        "Linear",
        "lm_head",
    ]


def test_copies_save_themselves_and_a_dequantized_model_saves_plainly(tmp_path):
    model = language_model("falcon")
    nvfp4.quantize_model(model)
    torch.save(model, tmp_path / "whole.pt")
    copies, before = (
        [copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)],
        logits(model),
    )
    nvfp4.dequantize_model(model)
    for each in copies:
        each.save_pretrained(tmp_path, state_dict=each.state_dict())
        assert_same_bits(logits(nvfp4.from_pretrained(tmp_path)), before)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in saved(tmp_path)[1]
    assert relative_error(logits(type(model).from_pretrained(tmp_path)), before) < 1e-5


def test_what_cannot_be_saved_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"pre_quant_scale of .*o_proj"):
        nvfp4.from_pretrained(CHECKPOINTS / "modelopt-awq").save_pretrained(tmp_path)
    model = language_model("llama").to("meta")
    nvfp4.quantize_model(model)
    with pytest.raises(ValueError, match="on the meta device"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@torch.no_grad()
def test_a_diffusers_model_round_trips(device, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "cross_attention_dim": 32,
        "caption_channels": 16,
    }
    model = diffusers.LTXVideoTransformer3DModel(16, 16, num_layers=1, **sizes).eval().to(device)
    report = nvfp4.quantize_model(model)
    model.save_pretrained(tmp_path / "transformer", max_shard_size=10_000, variant="fp4")
    loaded = nvfp4.from_pretrained(tmp_path, subfolder="transformer", variant="fp4", device=device)
    inputs = [
        each.to(device)
        for each in (torch.randn(1, 8, 16), torch.randn(1, 3, 16), torch.tensor([9]), torch.ones(1, 3))
    ]
    assert packed_layers(loaded) == report.converted
    assert_same_bits(*(each(*inputs, num_frames=2, height=2, width=2).sample for each in (loaded, model)))
    with pytest.raises(ValueError, match="compressed-tensors"):
        type(model).from_pretrained(tmp_path / "transformer", variant="fp4")
