"""load_checkpoint, on single files that ComfyUI and ModelOpt wrote, and on our own state dicts."""

import copy
import json

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from nvfp4_helpers import assert_same_bits, relative_error
from nvfp4_models import CHECKPOINTS, edited, expected, language_model, logits, mlp, packed_layers
from safetensors.torch import save_file, save_model
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot run on packed")


class Three(nn.Module):
    def __init__(self, middle=40):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(64, 128), nn.Linear(128, middle), nn.Linear(middle, 64)

    def forward(self, x):
        return self.fc3(self.fc2(self.fc1(x).relu()).relu())


def file_of(name):
    return CHECKPOINTS / name / "model.safetensors"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("comfyui", {}),
        ("comfyui-header", {}),
        ("comfyui-padded-columns", {}),
        ("modelopt-file-linear", {"hi_first": False}),
        ("modelopt-file-swizzled", {"hi_first": False}),
        ("modelopt-file-mixed", {"hi_first": False}),
    ],
)
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_results_equal_those_of_the_tool(device, name, options, start):
    with torch.device(start):
        module = Three()
    assert nvfp4.load_checkpoint(module, file_of(name), device=device, **options) is module
    known = expected(name, device)
    assert packed_layers(module) == ["fc1", "fc2"]
    assert relative_error(module(known["input"]), known["output"]) < 1e-4


def test_comfyui_decides_which_layers_quantize_their_inputs():
    module = nvfp4.load_checkpoint(Three(), file_of("comfyui"))
    assert module.fc1.packed("weight").input_scale > 0 and module.fc2.packed("weight").input_scale is None


def test_weights_that_cannot_stay_packed_are_named():
    with pytest.warns(UserWarning, match="fc3.weight cannot run on packed"):
        nvfp4.load_checkpoint(Three(), file_of("comfyui-padded-columns"))


def test_comfyuis_header_from_modelopt_does_not_settle_the_nibble_order():
    with pytest.raises(ValueError, match=r"does not settle its nibble order, .*pass hi_first=\."):
        nvfp4.load_checkpoint(Three(), file_of("modelopt-file-swizzled"))
    with pytest.raises(ValueError, match='those of layout="swizzled"'):
        nvfp4.load_checkpoint(Three(), file_of("modelopt-file-swizzled"), hi_first=False, layout="linear")


def only_first_layer(state):
    """Both layouts of a 128 x 64 matrix have the same shape."""
    for key in [key for key in state if not key.startswith("fc1.") or key.endswith("comfy_quant")]:
        del state[key]


def test_modelopts_single_file_does_not_settle_the_layout(tmp_path):
    edited(
        "modelopt-file-linear", tmp_path, only_first_layer, header=lambda h: h.pop("_quantization_metadata")
    )
    with pytest.raises(ValueError, match=r"does not settle the layout of its scales, .*pass layout=\."):
        nvfp4.load_checkpoint(nn.ModuleDict({"fc1": nn.Linear(64, 128)}), tmp_path / "model.safetensors")


def test_a_file_as_ltx_2_reads_it(tmp_path):
    def as_ltx(state):
        only_first_layer(state)
        state |= {f"model.diffusion_model.{key}": state.pop(key) for key in list(state)}
        state["vae.conv.weight"] = torch.ones(2, 2, dtype=torch.int8)

    path = edited("comfyui", tmp_path, as_ltx) / "model.safetensors"
    module = nn.ModuleDict({"fc1": nn.Linear(64, 128)})
    with pytest.raises(ValueError, match="pass hi_first= and layout="):
        nvfp4.load_checkpoint(module, path)
    nvfp4.load_checkpoint(module, path, hi_first=True, layout="swizzled")
    assert_same_bits(
        module.fc1.weight.clone(), nvfp4.load_checkpoint(Three(), file_of("comfyui")).fc1.weight.clone()
    )


def marker(**notes):
    return lambda state: state.update(
        {"fc3.comfy_quant": torch.tensor(list(json.dumps(notes).encode()), dtype=torch.uint8)}
    )


@pytest.mark.parametrize(
    ("middle", "change", "message"),
    [
        (40, marker(format="mxfp8"), "fc3 is stored as.*mxfp8"),
        (40, lambda s: s.pop("fc2.bias"), "lacks fc2.bias"),
        (40, lambda s: s.update({"fc4.bias": torch.ones(3)}), "holds fc4.bias.*strict=False"),
        (
            40,
            lambda s: s.update({"fc1.svdquant_lora_a": torch.ones(2, 64)}),
            "fc1.svdquant_lora_a, which cannot",
        ),
        (40, lambda s: s.update({"fc3.weight_scale_inv": s.pop("fc3.weight_scale")}), "fc3.weight_scale_inv"),
        (
            40,
            lambda s: s.update({f"{p}.{k}": s[k].clone() for k in list(s) for p in "ab"}),
            "several prefixes",
        ),
        (
            36,
            lambda s: s.update({"fc2.bias": torch.ones(36), "fc3.weight": s["fc3.weight"][:, :36].clone()}),
            r"fc2.weight is \(48, 128\)",
        ),
    ],
)
def test_a_refusal_leaves_the_module_as_it_was(tmp_path, middle, change, message):
    module = Three(middle)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=message):
        nvfp4.load_checkpoint(module, edited("comfyui", tmp_path, change) / "model.safetensors")
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_damaged_scales_leave_a_module_that_can_be_loaded_again(tmp_path):
    module = Three()
    with pytest.raises(ValueError, match=r"fc2\.weight_scale_2 gives a global scale of 0"):
        nvfp4.load_checkpoint(module, edited("comfyui", tmp_path, lambda s: s["fc2.weight_scale_2"].zero_()))
    known = expected("comfyui")
    assert (
        relative_error(nvfp4.load_checkpoint(module, file_of("comfyui"))(known["input"]), known["output"])
        < 1e-4
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_a_state_dict_with_tied_weights_loads_into_an_empty_model(device, tmp_path, family):
    accelerate, path = pytest.importorskip("accelerate"), tmp_path / "weights.safetensors"
    model = language_model(family, tie_word_embeddings=True)
    nvfp4.quantize_model(model, device=device)
    save_model(model, path)
    with accelerate.init_empty_weights():
        fresh = type(model)(model.config)
    fresh.tie_weights()
    nvfp4.load_checkpoint(fresh, path, device=device).eval()
    assert fresh.lm_head.weight is fresh.get_input_embeddings().weight
    assert_same_bits(logits(fresh), logits(model))


@pytest.mark.parametrize(
    ("family", "options"), [("t5", {"include": ["*", "wo"]}), ("mixtral", {"skip": "experts"})]
)
def test_the_file_decides_which_layers_are_nvfp4(tmp_path, family, options):
    """This is how release 0.6.0 converted these models, and it stored no notice."""
    model, fresh, path = language_model(family), language_model(family), tmp_path / "weights.safetensors"
    notices = {f"{name}.weight" for name in nvfp4.quantize_model(model, **options).converted}
    save_file({key: each.clone() for key, each in model.state_dict().items() if key not in notices}, path)
    assert nvfp4.quantize_model(fresh).converted != packed_layers(model)
    assert packed_layers(nvfp4.load_checkpoint(fresh, path)) == packed_layers(model)
    assert_same_bits(logits(fresh), logits(model))


def test_buffers_that_would_stay_empty_are_refused(tmp_path):
    model = language_model("llama")
    save_model(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"inv_freq.* would stay on the meta device"):
        nvfp4.load_checkpoint(model.to("meta"), tmp_path)


def test_an_unquantized_file_is_quantized(tmp_path):
    model = mlp()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    nvfp4.quantize_model(model)
    x = torch.randn(3, 64)
    assert_same_bits(nvfp4.load_checkpoint(mlp(), tmp_path)(x), model(x))


@pytest.mark.parametrize("kind", [nn.Linear, nvfp4.Linear])
def test_a_single_layer(kind):
    whole = nvfp4.load_checkpoint(Three(), file_of("comfyui"))
    layer = nvfp4.load_checkpoint(kind(64, 128), file_of("comfyui"), prefix="fc1")
    assert_same_bits(layer.quantized.data, whole.fc1.quantized.data)


def test_an_offloaded_module_is_refused():
    module = pytest.importorskip("accelerate").cpu_offload(Three(), "cpu")
    with pytest.raises(ValueError, match="old weights"):
        nvfp4.load_checkpoint(module, file_of("comfyui"))
