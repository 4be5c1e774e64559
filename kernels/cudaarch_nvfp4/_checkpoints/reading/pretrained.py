"""Build a transformers or diffusers model from a checkpoint's own config, and load it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch

from ..._checks import check_dtype
from ..._format import Layout
from ..._layers.kinds import kind_of
from ..._models.conversion import DeviceLike
from ..writing.saving import STOP_KEY
from .dialects.declarations import declared, quantization_config
from .dialects.keys import refusal_of
from .files import Folder, TensorFiles, listed
from .filling import Filling, default_device
from .fitting import fitted
from .into_module import load_into, misfit
from .stored_weights import StoredWeights, stored_weights

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_REPLACED_OPTIONS = {"device_map": "device", "torch_dtype": "dtype", "quantization_config": "skip or include"}


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: DeviceLike | None = None,
    dtype: torch.dtype | str | None = None,
    activations: bool | None = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] | None = None,
    lm_head: bool = False,
    subfolder: str = "",
    variant: str | None = None,
    model_class: Any = None,
    hi_first: bool | None = None,
    layout: Layout | None = None,
    **options: Any,
) -> Any:
    """Return the transformers or diffusers model in a folder or on the Hub, with its NVFP4 weights packed.

    An unquantized checkpoint is quantized as it is read, for which `skip`, `include` and `lm_head` are those
    of `quantize_model`. Other options, such as `revision`, `trust_remote_code` and `attn_implementation`, are
    those of the library's own `from_pretrained`.
    """
    for name in options.keys() & _REPLACED_OPTIONS.keys():
        raise TypeError(f"from_pretrained takes no {name}: pass {_REPLACED_OPTIONS[name]}")
    value_type = _value_type(dtype)
    filling = Filling(default_device() if device is None else device, activations, skip, include, lm_head)
    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    folder = Folder(Path(source).expanduser().as_posix(), subfolder, hub_options)
    config = _read_config(folder)
    quantization, is_diffusers = quantization_config(folder, config), "_diffusers_version" in config
    if is_diffusers:
        model = _empty_diffusers_model(config, model_class, options)
    else:
        model = _empty_transformers_model(folder, model_class, options)
    with ExitStack() as closing:
        files = TensorFiles(folder.weight_files(variant), closing)
        stored = stored_weights(files, declared(files, quantization, not is_diffusers), "", hi_first, layout)
        filling.check(stored, folder)
        if is_diffusers:
            _cast_diffusers_model(model, value_type or stored.dtype)
            load_into(model, stored, filling, folder, strict=True)
        else:
            model = _deferred_transformers_model(model, stored, folder, value_type, options)
            filling.fill(model, stored)
    return model.eval()


def _value_type(given: torch.dtype | str | None) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype: Any = getattr(torch, given, given) if isinstance(given, str) else given
    check_dtype("dtype", dtype)
    return cast(torch.dtype, dtype)


def _read_config(folder: Folder) -> dict[str, Any]:
    if Path(folder.source).is_file():
        raise ValueError(
            f"{folder.source} is a file: pass its folder, or build the model and call load_checkpoint"
        )
    config = folder.read_json("config.json")
    if config is not None:
        return config
    if pipeline := folder.read_json("model_index.json"):
        parts = (name for name, value in pipeline.items() if isinstance(value, list))
        raise ValueError(f"{folder} is a diffusers pipeline: pass subfolder= for one of {listed(parts, 20)}")
    raise FileNotFoundError(
        f"found no config.json in {folder}: check the name and the connection to the Hub, or build the model "
        "and call load_checkpoint"
    )


def _unknown_class(name: object, library: str) -> ValueError:
    return ValueError(
        f"this {library} has no model class {name}: install a newer one, pass model_class=, or pass "
        "trust_remote_code=True if the checkpoint brings its own code"
    )


def _empty_diffusers_model(config: dict[str, Any], model_class: Any, options: dict[str, Any]) -> Any:
    import diffusers
    from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]

    model_class = model_class or getattr(diffusers, config["_class_name"], None)
    if model_class is None:
        raise _unknown_class(config["_class_name"], "diffusers")
    with init_empty_weights():
        return model_class.from_config(
            {key: config[key] for key in config if key != "quantization_config"}, **options
        )


def _cast_diffusers_model(model: Any, dtype: torch.dtype) -> None:
    kept = model._keep_in_fp32_modules or ()
    # Only what the checkpoint fills is cast, as diffusers does it. Tables of positions stay in float32.
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(name in key.split(".") for name in kept):
            tensor.data = tensor.data.to(dtype)


def _empty_transformers_model(folder: Folder, model_class: Any, options: dict[str, Any]) -> Any:
    """Return the model on the meta device. The options that change its config are taken out of `options`."""
    import transformers

    is_trusted = options.pop("trust_remote_code", False)
    overrides = dict(options)
    options.clear()
    config, unused = transformers.AutoConfig.from_pretrained(
        folder.source,
        subfolder=folder.subfolder,
        trust_remote_code=is_trusted,
        return_unused_kwargs=True,
        **folder.hub_options,
        **overrides,
    )
    options |= {name: value for name, value in overrides.items() if name in unused}
    for each in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", STOP_KEY):
            vars(each).pop(key, None)
    name = next(iter(config.architectures or ()), None)
    remote = [
        auto for auto, path in getattr(config, "auto_map", {}).items() if str(path).endswith(f".{name}")
    ]
    model_class = model_class or getattr(
        transformers, remote[-1] if remote and is_trusted else str(name), None
    )
    if model_class is None:
        raise _unknown_class(name, "transformers")
    with torch.device("meta"):
        if issubclass(model_class, torch.nn.Module):
            skeleton = model_class(copy.deepcopy(config))
        else:
            skeleton = model_class.from_config(copy.deepcopy(config), trust_remote_code=is_trusted)
    # An auto class may build only the text part of a model.
    skeleton.config = config if type(config) is type(skeleton.config) else config.get_text_config()
    return skeleton


def _deferred_transformers_model(
    skeleton: Any, stored: StoredWeights, folder: Folder, dtype: torch.dtype | None, options: dict[str, Any]
) -> Any:
    """Let transformers rename, rearrange and tie the weights, which are not read yet."""
    generation = folder.read_json("generation_config.json")
    if generation is not None and skeleton.can_generate():
        options = {"generation_config": type(skeleton.generation_config).from_dict(generation)} | options
    model, found = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=fitted(stored.state, skeleton),
        dtype=dtype or skeleton.config.dtype or stored.dtype,
        output_loading_info=True,
        # Its own error would not name the weight.
        ignore_mismatched_sizes=True,
        **options,
    )
    for key, in_file, in_model in sorted(found["mismatched_keys"]):
        raise misfit(key, in_file, in_model, folder)
    if found["missing_keys"]:
        raise ValueError(
            f"{folder} lacks {listed(found['missing_keys'])}, which {type(model).__name__} would fill with "
            "random values: pass the model_class that it was saved from, or use an undamaged copy"
        )
    layers = {name for name, module in model.named_modules() if kind_of(module)}
    if extras := [key for key in found["unexpected_keys"] if key.rpartition(".")[0] in layers]:
        raise refusal_of(extras)
    model.name_or_path = model.config.name_or_path = folder.source
    return model
