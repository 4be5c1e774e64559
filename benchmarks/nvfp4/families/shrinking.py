"""Shrink a default config by the names of its keys."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

VOCABULARY = 320
# No width shrinks to 6, so a layer with 6 outputs in a model with experts is a router.
EXPERTS = 6
# Special tokens get the ids from here on, and text uses those below.
FIRST_SPECIAL_TOKEN = 256


class Plan(NamedTuple):
    width: int
    heads: int
    cuts_layers: bool = True
    fills_blanks: bool = False
    """Some default configs leave a required value as None."""


# Rotary embeddings may assume heads of 64 or 128 features, and some families pick layers by their numbers.
PLANS = (
    Plan(64, 2),
    Plan(64, 2, fills_blanks=True),
    Plan(128, 2),
    Plan(128, 1),
    Plan(64, 2, cuts_layers=False),
)

_TOKEN = re.compile(r"token_(id|index|ids)$|(image|audio|video)_\w*_id$|^pad(ding)?_(index|idx)$")
_DEPTH = re.compile(
    r"(^|_)(num|n)_(\w+_)?(layers?|blocks)(_\w+)?$|^depths?$|_depths?$|(coder|^)_?layers$|layers_per_block"
)
_NOT_DEPTH = re.compile(r"shared|feat_extract|nextn|mtp|dense|stage")
_LAYER_NUMBERS = re.compile(r"(indexes|indices|_layers|layer_ids|layers_id|layer_idx|feature_layer|_places)$")
_HEADS = re.compile(r"heads?$|^n_?head|heads_")
_HEAD_WIDTH = re.compile(r"head_(dim|size)$|dim_head$|d_head$|^d_kv$|kv_channels|headdim")
_INNER_WIDTH = re.compile(r"intermediate|ffn|d_ff|mlp_(dim|hidden)|feed_?forward|n_inner|d_inner")
_WIDTH = re.compile(r"size|dim|width|channel|^d_|embd|rank|hidden|features|units|filters|d_ssm|d_state")
_NOT_WIDTH = re.compile(
    r"(image|img|patch|window|sample|chunk|block|kernel|crop|input|grid|context|feature|pool|group|batch)_size"
    r"|sample_(width|height)|max_size|feat_sizes|pos_emb|max_|position_emb|image_embedding_size|divisible"
)
_EXPERT_COUNT = re.compile(r"(num|n)_(local_|routed_|moe_|primary_)?experts$")
_EXPERTS_PER_TOKEN = re.compile(r"experts_per_tok|top_?k_experts|moe_(top_?)?k$|activated_experts|^top_k$")
_BLANKS = {
    "in_channels": 4,
    "patch_size": 2,
    "sample_size": 8,
    "prediction_length": 4,
    "n_shared_experts": 1,
    "image_token_index": VOCABULARY - 1,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
}
_AT_MOST = {
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": 1,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "full_attention_interval": 2,
    "encoder_sparse_step": 2,
    "decoder_sparse_step": 2,
    "n_group": 2,
    "topk_group": 1,
    "n_groups": 1,
    "mamba_n_groups": 1,
    "num_kv_shared_layers": 0,
    "zero_expert_num": 0,
    "rotary_dim": 16,
    "chunk_size": 16,
    "mamba_chunk_size": 16,
    "max_position_embeddings": 2048,
    "num_codebooks": 4,
    "num_expert_group": 2,
    "codebook_size": 256,
    "mm_tokens_per_image": 4,
    "max_source_positions": 32,
    "n_window": 16,
    "ch": 32,
    "ngram_vocab_size_base": 512,
}


def shrink(config: Mapping[str, Any], plan: Plan, tokens: dict[int, int] | None = None) -> dict[str, Any]:
    """`tokens` has the new id of each special token, on which nested configs must agree."""
    tokens = {} if tokens is None else tokens
    small = {key: _shrink_value(str(key), value, config, plan, tokens) for key, value in config.items()}
    patch, image = config.get("patch_size"), config.get("image_size")
    if type(patch) is int and type(image) is int and patch >= 14 and plan.cuts_layers:
        small["image_size"] = 4 * patch
    return small | _fewer_layers(config, small) if plan.cuts_layers else small


def _shrink_value(key: str, value: Any, config: Mapping[str, Any], plan: Plan, tokens: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return value if key in ("id2label", "label2id") else shrink(value, plan, tokens)
    if isinstance(value, list | tuple):
        if re.search(r"axes_dim|rope_(axes_)?dim|mrope_section", key):
            return _rotary_sections(key, value, config, plan)
        return type(value)(_shrink_value(key, each, config, plan, tokens) for each in value)
    if value is None:
        return _filled(key, config, plan)
    if type(value) is not int or value <= 0:
        return value
    if _TOKEN.search(key):
        is_small = value < FIRST_SPECIAL_TOKEN
        return value if is_small else tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens))
    if _EXPERT_COUNT.search(key) and value > 1:
        return EXPERTS
    return min(value, _limit(key, value, config, plan))


def _filled(key: str, config: Mapping[str, Any], plan: Plan) -> int | None:
    is_of_experts = _EXPERT_COUNT.search(key) or key == "moe_intermediate_size"
    is_of_experts = is_of_experts or (_EXPERTS_PER_TOKEN.search(key) and key != "top_k")
    is_of_heads = key in ("head_dim", "num_key_value_heads") or re.search("(text|cross)\\w+_dim", key)
    if is_of_experts or (plan.fills_blanks and is_of_heads):
        return _limit(key, VOCABULARY, config, plan)
    return _BLANKS.get(key) if plan.fills_blanks else None


def _limit(key: str, value: int, config: Mapping[str, Any], plan: Plan) -> int:
    head = plan.width // plan.heads
    if key in _AT_MOST:
        return _AT_MOST[key]
    if "vocab" in key:
        return VOCABULARY
    if re.search("_mults?$|_multiples$", key):
        return 2
    if _EXPERT_COUNT.search(key):
        return EXPERTS
    if _EXPERTS_PER_TOKEN.search(key):
        return 2
    if _HEAD_WIDTH.search(key):
        return head // 2 if re.search("[rn]ope", key) else head
    if _HEADS.search(key):
        # A Mamba layer's heads fill twice the model's width.
        if "mamba" in key or (key == "num_heads" and "expand" in config):
            return 2 * plan.heads
        is_grouped = value != config.get("num_attention_heads", value) and "q_lora_rank" not in config
        return 1 if re.search("key_value|kv", key) and is_grouped else plan.heads
    if _DEPTH.search(key) or _NOT_WIDTH.search(key):
        return value
    if key == "mamba_d_ssm":
        return 2 * plan.width
    if _INNER_WIDTH.search(key):
        # Matrices that are not square show a transposition.
        return 48 if re.search("moe|expert", key) else plan.width + 32
    return plan.width if _WIDTH.search(key) else value


def _rotary_sections(key: str, sections: Any, config: Mapping[str, Any], plan: Plan) -> Any:
    head = plan.width // plan.heads
    if key == "mrope_section":
        old = sum(sections)
        total = head // 2 * old // 64 if old in (32, 64) else old
    else:
        total = min(sum(sections), head)
    rest = [max(each * total // sum(sections) // 2 * 2, 2) for each in sections[1:]]
    return sections if total == sum(sections) else type(sections)([total - sum(rest), *rest])


def _fewer_layers(config: Mapping[str, Any], small: Mapping[str, Any]) -> dict[str, Any]:
    """Keep two layers, or one of each kind if the config lists the kinds."""
    depths = {key: small[key] for key in small if _DEPTH.search(str(key)) and not _NOT_DEPTH.search(key)}
    changes: dict[str, Any] = {}
    for key, depth in depths.items():
        if isinstance(depth, list | tuple) and re.search("depths|num_|per_block", key):
            changes[key] = [min(each, 1) if type(each) is int else each for each in depth]
    counts = {key: depth for key, depth in depths.items() if type(depth) is int and depth > 2}
    if not counts and (kinds := config.get("layers_block_type") or config.get("layer_types")):
        counts = {"": len(kinds)}
    for key, depth in counts.items():
        lists = {
            name: each
            for name, each in small.items()
            if isinstance(each, list | tuple) and len(each) == depth
        }
        if depth <= 7:
            lists = {name: each for name, each in lists.items() if "layer" in name}
        kept = _one_of_each_kind(list(lists.values()), depth)
        changes |= {name: [each[index] for index in kept] for name, each in lists.items()}
        changes |= {key: len(kept)} if key else {}
        if isinstance(overrides := small.get("per_layer_config"), dict):
            by_layer = {int(layer): each for layer, each in overrides.items()}
            changes["per_layer_config"] = {
                new: by_layer[old] for new, old in enumerate(kept) if old in by_layer
            }
    for key, numbers in small.items() if counts else ():
        is_list = isinstance(numbers, list | tuple) and all(type(each) is int for each in numbers)
        if key not in changes and is_list and numbers and _LAYER_NUMBERS.search(str(key)):
            changes[key] = sorted({min(each, 1) for each in numbers})
    if counts and "out_indices" in changes:
        changes |= {"out_features": None, "stage_names": None}
    return changes


def _one_of_each_kind(lists: list[Any], depth: int) -> list[int]:
    first: dict[str, int] = {}
    for index in range(depth):
        first.setdefault(repr([each[index] for each in lists]), index)
    return sorted(first.values())[:5] if len(first) > 1 else [0, 1]
