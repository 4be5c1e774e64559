"""Guess a model's inputs from the names of its arguments. The caller keeps the first guess that runs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]

_TEXT = 12
_SIDE = 8
_GRID = (1, 4, 4)
_MEDIA = ("pixel_values", "input_features", "input_values", "pixel_values_videos", "grid_thw")


def _first(config: Any, *names: str, default: Any = None) -> Any:
    values = vars(config) if not isinstance(config, Mapping) else config
    return next((values[name] for name in names if values.get(name) is not None), default)


def _accepted(model: Any, inputs: Inputs) -> Inputs:
    arguments = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in arguments}


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


def takes_media(model: Any) -> bool:
    return bool(_accepted(model, dict.fromkeys(_MEDIA)))


def has_media(inputs: Inputs) -> bool:
    return any(name in inputs for name in _MEDIA)


def for_transformers(model: Any) -> Iterator[Inputs]:
    """Yield inputs with an image or a sound first, and text alone last."""
    config = model.config
    if _accepted(model, {"grid_thw": None}):
        first = next(iter(inspect.signature(model.forward).parameters))
        for patches in _patches(config):
            yield {first: patches, "grid_thw": torch.tensor([_GRID])}
    for kind, guesses in (("image", _images(model)), ("audio", _sounds(model))):
        token = _first(config, f"{kind}_token_id", f"{kind}_token_index")
        # The text needs one placeholder for each feature, and only the encoder knows how many it makes.
        for media in guesses:
            counts = [0] if token is None else _feature_counts(model, kind, media)
            for count in counts:
                yield _accepted(model, _text(config, token, count) | media)
    text = _accepted(model, _text(config, None, 0))
    if "input_ids" in text:
        yield text
        yield {"input_ids": text["input_ids"]}


def _feature_counts(model: Any, kind: str, media: Inputs) -> list[int]:
    encode = getattr(model.base_model, f"get_{kind}_features", None)
    usual = [4, 16, 1, 8, 32]
    if encode is None:
        return usual
    try:
        arguments = inspect.signature(encode).parameters
        features = encode(**{name: value for name, value in media.items() if name in arguments})
        features = getattr(features, "pooler_output", features)
        return [sum(each.shape[:-1].numel() for each in features), *usual]
    except Exception:
        return usual


def _text(config: Any, token: int | None, count: int) -> Inputs:
    top = min(getattr(config.get_text_config(), "vocab_size", None) or 30, 30)
    words = torch.randint(min(4, top - 1), top, (1, _TEXT))
    ids = torch.cat([words[:, :3], torch.full((1, count), token or 0), words[:, 3:]], dim=1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": words[:, :5]}
    if count:
        inputs["mm_token_type_ids"] = (ids == token).int()
    return inputs | {"qformer_input_ids": words, "use_cache": False}


def _patches(vision: Any) -> Iterator[Tensor]:
    count, patch = torch.Size(_GRID).numel(), _first(vision, "patch_size", default=16)
    for shape in ((3 * 2 * patch**2,), (3 * patch**2,), (3, patch, patch)):
        yield torch.randn(count, *shape)


def _images(model: Any) -> Iterator[Inputs]:
    accepted = _accepted(model, dict.fromkeys((*_MEDIA, "image_grid_thw", "image_sizes")))
    name = next((each for each in ("pixel_values", "pixel_values_videos") if each in accepted), None)
    if name is None:
        return
    vision = _first(model.config, "vision_config", default=model.config)
    channels, patch = _first(vision, "num_channels", default=3), _first(vision, "patch_size", default=16)
    if "image_grid_thw" in accepted and type(patch) is int:
        for patches in _patches(vision):
            yield {name: patches, "image_grid_thw": torch.tensor([_GRID])}
        return
    size = _first(vision, "image_size", default=64)
    size = tuple(size)[:2] if isinstance(size, list | tuple) else (size, size)
    extras = {"image_sizes": torch.tensor([size])} if "image_sizes" in accepted else {}
    # An image may come alone, as tiles, or as the frames of a video.
    for batch in ((1,), (1, 1), (1, 2), (1, _first(vision, "num_frames", default=3))):
        yield {name: torch.randn(*batch, channels, *size)} | extras
    for shape in (size, (224, 224)):
        yield {name: torch.randn(1, channels, *shape)}


def _sounds(model: Any) -> Iterator[Inputs]:
    accepted = _accepted(model, dict.fromkeys(_MEDIA))
    audio = _first(model.config, "audio_config", "encoder_config", default=model.config)
    bins = _first(audio, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    if "input_values" in accepted:
        for shape in ((1, 4000), (1, 1, 4000), (1, _first(audio, "max_length", default=64), bins)):
            yield {"input_values": torch.randn(shape)}
    if "input_features" in accepted:
        frames = 2 * _first(audio, "max_source_positions", default=32)
        for shape, length in (((1, bins, frames), frames), ((1, 64, bins), 64), ((1, 64, 64), 64)):
            masks = dict.fromkeys(("input_features_mask", "feature_attention_mask"), _ones(1, length))
            if not _accepted(model, {"input_ids": None}):
                masks["attention_mask"] = _ones(1, length).bool()
            yield {"input_features": torch.randn(shape)} | masks


def for_diffusers(model: Any, width: int) -> Iterator[Inputs]:
    """Yield each layout of latents, with and then without the optional conditions."""
    config, arguments = model.config, inspect.signature(model.forward).parameters
    channels = _first(config, "in_channels", "in_visual_dim", "input_channels", "audio_channels", default=3)
    side = _SIDE if "timestep" in arguments or "t" in arguments else 32
    layouts = [
        (1, channels, side, side),
        (1, side * side, channels),
        (1, channels, 1, side, side),
        (1, channels, 2, side, side),
        (1, 2, channels, side, side),
        (1, 2, side, side, channels),
        (1, channels, 2048),
        (1, _TEXT, width),
        (1, channels, 9, side, side),
    ]
    rare = (
        "guidance",
        "class_labels",
        "image_embeds",
        "timestep_r",
        "encoder_hidden_states_2",
        "encoder_attention_mask_2",
    )
    for left_out, shape in product((rare, rare[1:], ()), layouts):
        inputs = _conditions(config, width, torch.randn(shape))
        if "cap_feats" in arguments:
            inputs["x"] = list(inputs["x"])
        if "controlnet_cond" in arguments and "sample" in arguments:
            inputs["controlnet_cond"] = torch.randn(1, 3, 8 * side, 8 * side)
        yield {
            name: value
            for name, value in _accepted(model, inputs).items()
            if name not in left_out or arguments[name].default is inspect.Parameter.empty
        }


def _conditions(config: Mapping[str, Any], width: int, latents: Tensor) -> Inputs:
    axes = len(_first(config, "axes_dims_rope", default=range(3)))
    text, size = torch.randn(1, _TEXT, width), torch.tensor([[64.0, 64.0]])
    groups: dict[str, Any] = {
        "hidden_states sample x latents controlnet_cond": latents,
        "timestep timesteps t r_timestep timestep_r sigma guidance timestep_ratio": torch.tensor([0.5]),
        "encoder_hidden_states audio_encoder_hidden_states encoder_hidden_states_2 text_bth": text,
        "encoder_hidden_states_t5 image_embeds inputs_embeds": text,
        "encoder_attention_mask encoder_attention_mask_2 encoder_mask": _ones(1, _TEXT).bool(),
        "pooled_projections pooled_embeds": text[:, 0],
        "original_size target_size crop_coords": size,
        "img_ids": torch.randint(_SIDE, (_SIDE**2, axes)).float(),
        "txt_ids": torch.zeros(_TEXT, axes),
        "position_ids": torch.randint(_SIDE, (_TEXT + _SIDE**2, axes)),
        "img_shapes": [[(1, _SIDE, _SIDE)]],
        "cap_feats": list(text),
        "class_labels": _ones(1),
        "text_lens": torch.tensor([_TEXT]),
        "num_frames": 1,
        "height width audio_num_frames": _SIDE,
        "audio_hidden_states": torch.randn(1, _SIDE, _first(config, "audio_in_channels", default=width)),
        "encoder_hidden_states_llama3": torch.randn(4, 1, _TEXT, width),
        "padding_mask": torch.zeros(1, 1, _SIDE, _SIDE),
    }
    return {name: value for names, value in groups.items() for name in names.split()}
