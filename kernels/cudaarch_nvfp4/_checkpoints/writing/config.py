"""The `quantization_config` of a compressed-tensors checkpoint."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor, nn

from ..._format import BLOCK
from ..._interop import COMPRESSED_INPUT_SCALE
from ..._layers.kinds import packed_modules

_FORMAT = "nvfp4-pack-quantized"
_SCHEME = {
    "num_bits": 4,
    "type": "float",
    "symmetric": True,
    "strategy": "tensor_group",
    "group_size": BLOCK,
    "scale_dtype": "torch.float8_e4m3fn",
}


def unquantized_layers(model: nn.Module, tensors: Mapping[str, Tensor]) -> list[str]:
    """transformers goes by the model's names, and vLLM, whose routers are linear too, by the keys."""
    named = [*model.named_parameters(remove_duplicate=False), *tensors.items()]
    layers = {
        key.removesuffix(".weight") for key, each in named if key.endswith(".weight") and each.ndim == 2
    }
    computed = (name for name, each in model.named_modules() if isinstance(each, nn.Linear))
    return sorted(layers.union(computed) - {name for name, _ in packed_modules(model)})


def quantization_config(
    layers: Mapping[str, str], keys: Container[str], ignored: list[str]
) -> dict[str, Any]:
    """`layers` has each NVFP4 layer's name in the checkpoint, with its name in the model."""
    # The output layer is no linear layer in vLLM.
    every_layer = ["Linear", *(layer for layer in layers if layer.endswith("lm_head"))]
    targets: dict[bool, set[str]] = {}
    for layer, module in layers.items():
        quantizes_inputs = f"{layer}.{COMPRESSED_INPUT_SCALE}" in keys
        targets.setdefault(quantizes_inputs, set()).update((layer, module))
    groups = [
        {
            "format": _FORMAT,
            "targets": sorted(names) if len(targets) > 1 else every_layer,
            "weights": _SCHEME | {"dynamic": False},
            "input_activations": _SCHEME | {"dynamic": "local"} if quantizes_inputs else None,
        }
        for quantizes_inputs, names in targets.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }
