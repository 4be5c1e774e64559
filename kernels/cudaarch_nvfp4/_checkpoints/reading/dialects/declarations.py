"""What a checkpoint's config and headers say about its quantization."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..files import Folder, TensorFiles, parse_json

COMFY_MARKER = "comfy_quant"
_COMFY_HEADER = "_quantization_metadata"
# The last two are what ModelOpt writes into ComfyUI's header.
_COMFY_FORMATS = ("nvfp4", "float8_e4m3fn", "float8_e5m2", "fp8", "mixed_precision")
_METHODS = ("compressed-tensors", "modelopt")
# A transform at these places is already part of the stored weights.
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")
# SGLang reads these from a ModelOpt config whose tensors were repacked afterwards.
_REPACKING_KEYS = ("swap_weight_nibbles", "checkpoint_weight_scale_layout")


@dataclass(frozen=True)
class Declarations:
    config: Mapping[str, Any]
    """This is `quantization_config`."""
    comfy_layers: Mapping[str, Mapping[str, Any]]
    """ComfyUI's description of each layer, whose name may lack the file's prefix."""
    has_comfy_markers: bool
    is_language_model: bool

    @property
    def is_modelopt(self) -> bool:
        return self.config.get("quant_method") == "modelopt"

    @property
    def is_comfy(self) -> bool:
        """ModelOpt can write ComfyUI's header too, but then always beside its own."""
        return self.has_comfy_markers or (bool(self.comfy_layers) and not self.is_modelopt)

    @property
    def is_plain_modelopt(self) -> bool:
        return self.is_modelopt and not self.comfy_layers and self.config.keys().isdisjoint(_REPACKING_KEYS)

    @property
    def has_quantized_cache(self) -> bool:
        return bool(self.config.get("kv_cache_scheme") or self.config.get("kv_cache_quant_algo"))

    @property
    def float8_blocks(self) -> list[list[int]]:
        schemes = (group.get("weights") or {} for group in self.config.get("config_groups", {}).values())
        return [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]

    def comfy_layer(self, layer: str) -> Mapping[str, Any]:
        """Return what ComfyUI notes about a layer, or raise if that is a format that we cannot run."""
        components = layer.split(".")
        names = (".".join(components[start:]) for start in range(len(components)))
        notes = next((self.comfy_layers[name] for name in names if name in self.comfy_layers), {})
        if notes and (notes.get("format") not in _COMFY_FORMATS or notes.get("convrot")):
            raise ValueError(f"{layer} is stored as {dict(notes)}, which is not supported: {SUPPORTED}")
        return notes


SUPPORTED = "use a checkpoint whose layers are plain NVFP4, FP8 or unquantized"


def quantization_config(folder: Folder, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the folder's description of its quantization, or raise if that names what we cannot apply."""
    found = dict(
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or {}
    )
    if modelopt := folder.read_json("hf_quant_config.json"):
        found = {"quant_method": "modelopt"} | modelopt.get("quantization", {}) | found
    _check_config(found, str(folder))
    return found


def _check_config(config: Mapping[str, Any], origin: str) -> None:
    if config and config.get("quant_method") not in _METHODS:
        raise ValueError(
            f"{origin} is quantized with quant_method {config.get('quant_method')!r}, and only "
            f"{' and '.join(_METHODS)} are read: use an NVFP4 or an unquantized checkpoint of this model"
        )
    for name, group in (config.get("transform_config") or {}).get("config_groups", {}).items():
        if places := {each["location"] for each in group["apply"]}.difference(_FOLDED_TRANSFORMS):
            raise ValueError(
                f"the transform_config of {origin} applies {name} to each {min(places)} at run time, which "
                f"is not supported: {SUPPORTED}"
            )
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError(
            f"{origin} is compressed by its sparsity_config, which is not supported: {SUPPORTED}"
        )


def declared(files: TensorFiles, config: Mapping[str, Any], is_language_model: bool) -> Declarations:
    def header(name: str) -> dict[str, Any]:
        return parse_json(files.metadata.get(name, "{}"), f"{name} in the file's header")

    markers = {
        key.removesuffix(f".{COMFY_MARKER}"): parse_json(bytes(files[key].tolist()), key)
        for key in files
        if key.endswith(f".{COMFY_MARKER}")
    }
    config = config or header("quantization_config")
    _check_config(config, "this file")
    return Declarations(
        config, markers | header(_COMFY_HEADER).get("layers", {}), bool(markers), is_language_model
    )
