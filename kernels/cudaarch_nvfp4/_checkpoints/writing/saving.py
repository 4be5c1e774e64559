"""Make `save_pretrained` of a converted transformers or diffusers model write compressed-tensors."""

from __future__ import annotations

import json
import os
import warnings
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..._interop import COMPRESSED_TENSORS_KEYS
from ..._layers import offloading
from ..._layers.kinds import dense_state, packed_modules
from ..._layers.linear import Linear
from .. import transformers_private
from .compressed import Checkpoint, compress

_BASES = {
    "transformers.modeling_utils.PreTrainedModel": "transformers",
    "diffusers.models.modeling_utils.ModelMixin": "diffusers",
}
_JOINED_BY_VLLM = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
# transformers reads this key as a file's name, and raises with its text if it is none. Others ignore it.
STOP_KEY = "transformers_weights"
_STOP_TEXT = (
    "(transformers would give some NVFP4 layers of this model wrong or random weights. "
    "Load it with cudaarch_nvfp4.from_pretrained or with vLLM.)"
)


def library_of(module: nn.Module) -> str | None:
    found = (_BASES.get(f"{base.__module__}.{base.__name__}") for base in type(module).__mro__)
    return next(filter(None, found), None)


def update_save_methods(model: nn.Module) -> None:
    """Give our `save_pretrained` to each model in `model` that has NVFP4 layers, and to no other."""
    for module in filter(library_of, model.modules()):
        if any(packed_modules(module)):
            original = type(module).save_pretrained  # type: ignore[attr-defined]
            vars(module)["save_pretrained"] = update_wrapper(partial(_save, module), original)
        elif getattr(vars(module).get("save_pretrained"), "func", None) is _save:
            del module.save_pretrained


def _save(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
) -> Any:
    save = partial(type(model).save_pretrained, model, save_directory, is_main_process)
    is_transformers = library_of(model) == "transformers"
    if not any(packed_modules(model)) or (
        is_transformers and transformers_private.saves_only_adapters(model)
    ):
        return save(**options)
    _check_savable(model, options)
    dense = dense_state(model, options.pop("state_dict", None) or model.state_dict())
    dense = {key: offloading.value_of(model, key, tensor) for key, tensor in dense.items()}
    if is_transformers:
        rearrange = partial(transformers_private.as_published, model)
        dense = transformers_private.without_tied_copies(model, dense)
        checkpoint = compress(model, dense, rearrange if options.get("save_original_format", True) else dict)
        options["save_original_format"] = False
    else:
        checkpoint = compress(model, dense, dict)
    _warn_of_unshared_scales(checkpoint)
    entries: dict[str, object] = {"quantization_config": checkpoint.config}
    if is_transformers and not _is_read_by_transformers(model, checkpoint):
        entries[STOP_KEY] = _STOP_TEXT

    def state_dict() -> dict[str, Tensor]:
        """Both libraries call this after they write the config, and before they write any weights."""
        if is_main_process:
            path = Path(save_directory, "config.json")
            config = json.loads(path.read_bytes()) | entries
            path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        return checkpoint.tensors

    vars(model)["state_dict"] = state_dict
    try:
        return save(**options)
    finally:
        del model.state_dict


def _check_savable(model: nn.Module, options: dict[str, Any]) -> None:
    if (
        not options.get("safe_serialization", True)
        or options.get("use_flashpack")
        or options.get("distributed_checkpoint")
    ):
        raise ValueError(
            "an NVFP4 checkpoint is written as plain safetensors: leave out the option for another format"
        )
    for name, module in packed_modules(model):
        if any(buffer.is_meta for buffer in module.packed_buffers().values()):
            raise ValueError(
                f"{name} is on the meta device, so it has no weights to save: stop offloading it first"
            )
        if name.endswith(".base_layer"):
            raise ValueError(
                f"{name} is inside an adapter: save the adapter with peft, and this model after its unload()"
            )


def _warn_of_unshared_scales(checkpoint: Checkpoint) -> None:
    """Layers that were converted apart, or with `share_scales=False`, are right for every reader but vLLM."""
    scales: dict[tuple[str, tuple[str, ...]], set[float]] = {}
    for layer in checkpoint.layers:
        parent, _, name = layer.rpartition(".")
        for names in (each for each in _JOINED_BY_VLLM if name in each):
            scale = float(checkpoint.tensors[f"{layer}.{COMPRESSED_TENSORS_KEYS[2]}"])
            scales.setdefault((parent, names), set()).add(scale)
    if unshared := [
        f"{', '.join(names)} of {parent}" for (parent, names), found in scales.items() if len(found) > 1
    ]:
        warnings.warn(
            f"{unshared[0]} differ in their global scales, so vLLM would compute wrong results with this "
            "checkpoint: for vLLM, convert the whole model in one call of quantize_model",
            stacklevel=3,
        )


def _is_read_by_transformers(model: nn.Module, checkpoint: Checkpoint) -> bool:
    """It reads NVFP4 only into an nn.Linear, and drops the global scale of whatever it rearranges."""
    if not all(isinstance(module, Linear) for _, module in packed_modules(model)):
        return False
    names: dict[str, str | None] = {}
    for key in checkpoint.tensors:
        layer, _, part = key.rpartition(".")
        names[key] = f"{checkpoint.layers[layer]}.{part}" if layer in checkpoint.layers else None
    return len(checkpoint.layers) == len(list(packed_modules(model))) and transformers_private.only_renames(
        model, names
    )
