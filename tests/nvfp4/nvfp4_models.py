"""Small models, and checkpoints that other tools wrote."""

import copy
import json
import shutil
from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

CHECKPOINTS = Path(__file__).with_name("checkpoints")
_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_FAMILIES = {
    "t5": {"d_ff": 96, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"head_dim": 32},
    "llama4_text": _EXPERTS | {"head_dim": 32, "intermediate_size_mlp": 96},
    "rwkv": {"num_hidden_layers": 2, "rescale_every": 1},
    "mamba": {"time_step_rank": 16},
}


def language_model(family, **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES.get(family, {}) | changes)
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    # Biases start as zeros, which would hide a lost one.
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model


@torch.no_grad()
def logits(model, length=9):
    tokens = torch.randint(3, 64, (2, length), generator=torch.Generator().manual_seed(1)).to(model.device)
    named = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **named).logits


def dequantized_copy(model):
    plain = copy.deepcopy(model)
    nvfp4.dequantize_model(plain)
    return plain


def packed_layers(model):
    return [name for name, module in model.named_modules() if hasattr(module, "packed_names")]


def mlp():
    return nn.Sequential(nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 48, bias=False))


def expected(name, device="cpu"):
    return load_file(CHECKPOINTS / name / "expected.safetensors", device=device)


def edited(name, folder, tensors=None, config=None, header=None):
    """Copy a checkpoint. Each function changes its part in place."""
    shutil.copytree(CHECKPOINTS / name, folder, dirs_exist_ok=True)
    if tensors or header:
        path = folder / "model.safetensors"
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        state = {key: tensor.clone() for key, tensor in load_file(path).items()}
        for change, part in ((tensors, state), (header, metadata)):
            if change:
                change(part)
        save_file(state, path, metadata)
    if config:
        settings = json.loads((folder / "config.json").read_text())
        config(settings)
        (folder / "config.json").write_text(json.dumps(settings))
    return folder
