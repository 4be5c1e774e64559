"""from_pretrained, on checkpoints that llmcompressor and ModelOpt wrote, and on unquantized ones."""

import json
import weakref

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4._checkpoints.reading.files import TensorFiles
from nvfp4_helpers import assert_same_bits, relative_error
from nvfp4_models import (
    CHECKPOINTS,
    dequantized_copy,
    edited,
    expected,
    language_model,
    logits,
    packed_layers,
)
from safetensors.torch import load_file

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:the KV cache stays", "error:.*cannot run on packed")

# Each has the number of modules that hold NVFP4 in it.
LANGUAGE_MODELS = {
    "compressed-tensors-llama": 7,
    "compressed-tensors-qwen3-moe": 5,
    "compressed-tensors-stacked": 5,
    "compressed-tensors-mixtral": 5,
    "compressed-tensors-llama4": 8,
    "compressed-tensors-gpt-oss": 5,
    "compressed-tensors-mixed": 2,
    "modelopt-llama": 7,
    "modelopt-qwen3-moe": 5,
    "modelopt-mixtral": 5,
    "modelopt-llama4": 8,
    "modelopt-gpt-oss": 5,
    "modelopt-awq": 7,
    "modelopt-w4a8": 7,
    "modelopt-mixed": 2,
}
ATTENTION = "model.layers.0.self_attn"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@torch.no_grad()
def test_logits_equal_those_of_the_tool(device, name):
    known = expected(name, device)
    model = nvfp4.from_pretrained(CHECKPOINTS / name, device=device, dtype=torch.float32)
    assert len(packed_layers(model)) == LANGUAGE_MODELS[name] and not model.training
    assert relative_error(model(known["input"]).logits, known["output"]) < 1e-4
    assert relative_error(dequantized_copy(model)(known["input"]).logits, known["output"]) < 1e-4

    model = nvfp4.from_pretrained(CHECKPOINTS / name, device=device)
    assert model.dtype == torch.bfloat16
    assert relative_error(model(known["input"]).logits, known["output"]) < 0.05
    assert model.generate(known["input"][:1], min_new_tokens=2, max_new_tokens=2).shape[0] == 1


def test_codes_and_scales_are_those_of_the_file():
    stored = load_file(CHECKPOINTS / "modelopt-qwen3-moe/model.safetensors")
    model = nvfp4.from_pretrained(CHECKPOINTS / "modelopt-qwen3-moe")
    expert = model.get_submodule(EXPERTS).packed("down_proj").quantized[2]
    for q, layer in (
        (model.get_submodule(ATTENTION).k_proj.quantized, f"{ATTENTION}.k_proj"),
        (expert, f"{EXPERTS}.2.down_proj"),
    ):
        assert_same_bits(q.data, stored[f"{layer}.weight"])
        assert_same_bits(q.repack(layout="linear").scales, stored[f"{layer}.weight_scale"])
        assert_same_bits(q.global_scale, stored[f"{layer}.weight_scale_2"])


@pytest.mark.parametrize("name", ["compressed-tensors-llama", "modelopt-llama"])
@torch.no_grad()
def test_quantized_activations_equal_those_of_the_tool(device, name):
    known = expected(name, device)

    def error(activations):
        model = nvfp4.from_pretrained(
            CHECKPOINTS / name, device=device, dtype=torch.float32, activations=activations
        )
        # One rounding that falls the other way changes a whole token, so most tokens are compared.
        errors = (model(known["long_input"]).logits - known["long_output"]).norm(dim=-1)
        return float((errors / known["long_output"].norm(dim=-1)).median())

    assert error(True) < 1e-3 and error(False) > 0.05
    assert error(None) == error(bool(nvfp4.is_available(device, tensor_cores=True)))


@pytest.mark.parametrize(
    ("name", "key", "factor"),
    [("modelopt-qwen3-moe", "weight_scale_2", 2), ("compressed-tensors-gpt-oss", "weight_global_scale", 0.5)],
)
@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*vLLM would compute")
def test_gate_and_up_may_differ_in_their_global_scales(device, tmp_path, name, key, factor):
    def rescale(state):
        # Halving the block scales and doubling the global one changes no value.
        layer = f"{EXPERTS}.1.up_proj"
        state[f"{layer}.{key}"] *= factor
        state[f"{layer}.weight_scale"] = (state[f"{layer}.weight_scale"].float() / 2).to(torch.float8_e4m3fn)

    model = nvfp4.from_pretrained(edited(name, tmp_path / "in", rescale), device=device, dtype=torch.float32)
    known = expected(name, device)
    assert model.get_submodule(EXPERTS).packed("gate_up_proj").has_halves
    model.save_pretrained(tmp_path / "out")
    same_kind = nvfp4.from_pretrained(CHECKPOINTS / name, device=device, dtype=torch.float32)
    same_kind.load_state_dict(model.state_dict())
    for each in (
        model,
        dequantized_copy(model),
        same_kind,
        nvfp4.from_pretrained(tmp_path / "out", device=device),
    ):
        assert relative_error(each(known["input"]).logits, known["output"]) < 1e-4


def test_an_expert_that_calibration_never_reached(tmp_path):
    def clear(state):
        for part in ("weight", "weight_scale_2", "input_scale"):
            state[f"{EXPERTS}.3.down_proj.{part}"].zero_()

    model = nvfp4.from_pretrained(edited("modelopt-qwen3-moe", tmp_path, clear))
    down = model.get_submodule(EXPERTS).down_proj
    assert not down[3].any() and down[2].any() and logits(model).isfinite().all()


def test_scales_of_the_cache_are_named():
    with pytest.warns(UserWarning, match="k_scale, v_scale are not needed"):
        nvfp4.from_pretrained(CHECKPOINTS / "modelopt-llama")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("modelopt-svdquant", "_svdquant_lora_a.*cannot be applied"),
        ("compressed-tensors-transform", "transform_config"),
    ],
)
def test_extras_that_cannot_be_applied_are_named(name, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.from_pretrained(CHECKPOINTS / name)


def changed(key, change):
    return lambda state: state.update({key: change(state[key]).contiguous()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("model.norm.weight"), "lacks model.norm.weight.*random"),
        (lambda s: s.pop(f"{ATTENTION}.q_proj.weight"), "has no .*q_proj.weight:"),
        (lambda s: s.pop(f"{ATTENTION}.q_proj.weight_scale"), "has no .*q_proj.weight_scale:"),
        (lambda s: s.pop(f"{ATTENTION}.q_proj.weight_scale_2"), "q_proj.weight is U8.*neither"),
        (
            lambda s: s[f"{EXPERTS}.1.up_proj.weight_scale_2"].zero_(),
            "1.up_proj.weight_scale_2 gives a global scale of 0",
        ),
        (lambda s: s[f"{ATTENTION}.v_proj.input_scale"].neg_(), "v_proj.input_scale is NaN or negative"),
        (
            lambda s: s.update({f"{ATTENTION}.o_proj.output_scale": torch.ones(1)}),
            "o_proj.output_scale, which cannot",
        ),
        (
            lambda s: s.update({"lm_head.pre_quant_scale": torch.ones(64)}),
            "lm_head.pre_quant_scale, which cannot",
        ),
        (changed(f"{ATTENTION}.k_proj.weight_scale", lambda t: t.float()), "k_proj.weight_scale is F32"),
        (
            changed(f"{ATTENTION}.k_proj.weight_scale", lambda t: t[:, :3]),
            r"k_proj.weight_scale is F8_E4M3 \[\d+, 3\]",
        ),
        (lambda s: [s.pop(key) for key in list(s) if f"{EXPERTS}.2.down" in key], "down_proj"),
        (
            lambda s: [s.update({key: s[key][:16]}) for key in s if "k_proj.weight" in key and s[key].ndim],
            "k_proj",
        ),
    ],
)
def test_damage_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.from_pretrained(edited("modelopt-qwen3-moe", tmp_path, change))


def test_mistakes_are_named(tmp_path):
    sharded = edited("compressed-tensors-llama", tmp_path / "sharded")
    for source, options, error, message in [
        (tmp_path / "absent", {}, FileNotFoundError, "neither a folder nor"),
        (tmp_path, {}, FileNotFoundError, "no config.json"),
        (sharded / "config.json", {}, ValueError, "is a file"),
        (sharded, {"device_map": "auto"}, TypeError, "pass device"),
        (sharded, {"device": "cuda:99"}, RuntimeError, "cannot run on device"),
        (sharded, {"dtype": torch.int8}, TypeError, "dtype must be"),
        (sharded, {"skip": "mlp"}, ValueError, "NVFP4 already"),
        (sharded, {"activations": "yes"}, TypeError, "True, False or None"),
    ]:
        with pytest.raises(error, match=message):
            nvfp4.from_pretrained(source, **options)
    shard = sharded / "model-00003-of-00006.safetensors"
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"{shard.name} is not a whole"):
        nvfp4.from_pretrained(sharded)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks the shards {shard.name}"):
        nvfp4.from_pretrained(sharded)
    other = edited(
        "compressed-tensors-llama",
        tmp_path / "other",
        config=lambda c: c["quantization_config"].update(quant_method="gptq"),
    )
    with pytest.raises(ValueError, match="quant_method 'gptq'"):
        nvfp4.from_pretrained(other)


def test_options_reach_transformers(tmp_path):
    folder = edited("compressed-tensors-llama", tmp_path / "part")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    model = nvfp4.from_pretrained(tmp_path, subfolder="part", attn_implementation="eager", use_cache=False)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (
        model.generation_config.max_new_tokens == 3
        and model.lm_head.weight is model.model.embed_tokens.weight
    )
    base = nvfp4.from_pretrained(folder, model_class=transformers.AutoModel)
    assert type(base).__name__ == "LlamaModel" and len(packed_layers(base)) == 7


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    changes = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    folder = edited(
        "compressed-tensors-llama", tmp_path / "own", config=lambda config: config.update(changes)
    )
    (folder / "own.py").write_text(REMOTE_CODE)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        nvfp4.from_pretrained(folder)
    model = nvfp4.from_pretrained(folder, trust_remote_code=True, dtype="float32")
    known = expected("compressed-tensors-llama")
    assert type(model).__name__ == "OwnModel"
    assert relative_error(model(known["input"]).logits, known["output"]) < 1e-4


def test_a_checkpoint_with_only_fp8_is_not_quantized_again(tmp_path):
    def without_nvfp4(state):
        for key in [key for key in state if "gate_proj" in key or "up_proj" in key]:
            del state[key]

    with pytest.raises(ValueError, match="has no NVFP4 layer"):
        nvfp4.from_pretrained(edited("modelopt-mixed", tmp_path, without_nvfp4))


def test_a_name_on_the_hub_is_found_in_its_cache(tmp_path):
    repository, commit = tmp_path / "models--team--tiny", "1" * 40
    edited("compressed-tensors-llama", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    model = nvfp4.from_pretrained("team/tiny", cache_dir=tmp_path, local_files_only=True)
    assert_same_bits(logits(model), logits(nvfp4.from_pretrained(CHECKPOINTS / "compressed-tensors-llama")))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "gpt2", "t5"])
def test_an_unquantized_checkpoint_is_quantized_as_it_is_read(device, tmp_path, family):
    model = language_model(family).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size=20_000)
    model = type(model).from_pretrained(tmp_path)
    report = nvfp4.quantize_model(model, skip="*[vo]_proj" if family == "llama" else (), device=device)
    loaded = nvfp4.from_pretrained(tmp_path, skip="*[vo]_proj" if family == "llama" else (), device=device)
    assert packed_layers(loaded) == report.converted
    assert_same_bits(logits(loaded), logits(model))


def test_a_model_that_stays_mostly_unquantized_is_reported(tmp_path):
    language_model("llama", vocab_size=4000).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"(?s)stays unquantized.*embed_tokens\.weight"):
        nvfp4.from_pretrained(tmp_path)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_few_tensors_of_the_file_are_in_memory_at_once(tmp_path, monkeypatch, is_quantized):
    model = language_model("mixtral", num_hidden_layers=12)
    if is_quantized:
        nvfp4.quantize_model(model)
    model.save_pretrained(tmp_path)
    read, alive, peak = TensorFiles.__getitem__, weakref.WeakSet(), []

    def counting(files, key):
        tensor = read(files, key)
        if "experts" in key:
            alive.add(tensor.untyped_storage())
            peak.append(len(alive))
        return tensor

    monkeypatch.setattr(TensorFiles, "__getitem__", counting)
    nvfp4.from_pretrained(tmp_path)
    assert len(peak) >= 12 * 12 and max(peak) <= len(peak) / 12


def test_modelopts_diffusers_export(device):
    pytest.importorskip("diffusers")
    known = expected("modelopt-diffusers", device)
    model = nvfp4.from_pretrained(CHECKPOINTS / "modelopt-diffusers", device=device, dtype=torch.float32)
    output = model(known["input"], timestep=known["timestep"], class_labels=known["class_labels"]).sample
    assert packed_layers(model) and relative_error(output, known["output"]) < 1e-3
