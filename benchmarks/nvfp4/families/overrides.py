"""Values for the families that the rules in `shrinking` do not suit. They replace the shrunk ones."""

from __future__ import annotations

from typing import Any

_ATTENTION_AND_MAMBA = ["linear_attention", "full_attention"]
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 64}
_GEMMA4 = {"enable_moe_block": True}
_QWEN4_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}

OVERRIDES: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {"vocabulary_map": {"<image>": 300}},
    "clvp": {"speech_config": {"vocab_size": 320}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "doge": {"is_moe": True, "num_experts": 16},
    "falcon_h1": {"mamba_d_head": 32},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "granitemoehybrid": {"layer_types": _ATTENTION_AND_MAMBA},
    "hunyuan_v1_moe": {"num_experts": 6, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 256}},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp": {"text_config": _QWEN4_INDEXER},
    "qwen4_exp_text": _QWEN4_INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 32},
    "CogVideoXTransformer3DModel": {"sample_height": 8, "sample_width": 8, "max_text_seq_length": 12},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "HiDreamImageTransformer2DModel": {
        "axes_dims_rope": [16, 8, 8],
        "caption_channels": [64, 64],
        "llama_layers": [0, 1, 2, 3],
    },
    "NucleusMoEImageTransformer2DModel": {"num_layers": 5, "capacity_factors": 2.0},
    "PixArtTransformer2DModel": {"use_additional_conditions": False},
}
