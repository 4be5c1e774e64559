"""A checkpoint as the state dict of the unquantized model, with deferred tensors for its weights."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._format import Layout
from ..deferred import Deferred
from .dialects import compressed_tensors, float8, modelopt, own
from .dialects.declarations import Declarations
from .dialects.keys import FLOAT8S, FLOATS, Keys, refusal_of
from .dialects.source import Nvfp4
from .files import TensorFiles, listed

_CACHE_SCALES = re.compile(r"\.[qkv]_(scale|zero_point)$|_proj\.[kv]_bias$")
# These describe no weight. They are from ModelOpt's FLUX, ComfyUI's older FP8 and llmcompressor's stacks.
_NOTES = re.compile(r"_bmm_quantizer\._amax$|(^|\.)scaled_fp8$|\.experts\.novices$")


@dataclass(eq=False)
class _Unquantized:
    key: str
    shape: torch.Size
    files: Mapping[str, Tensor]

    def values(self) -> Tensor:
        return self.files[self.key]


@dataclass
class StoredWeights:
    state: dict[str, Tensor]
    dtype: torch.dtype
    """The narrowest type among the unquantized values."""
    has_nvfp4: bool
    is_quantized: bool
    """Whether the config or a layer says so, in whatever format."""


def stored_weights(
    files: TensorFiles, declarations: Declarations, prefix: str, hi_first: bool | None, layout: Layout | None
) -> StoredWeights:
    """Describe what lies below `prefix`. This reads no weights, and refuses what could not be applied."""
    keys = Keys(files, declarations, prefix)
    keys.unread -= {key for key in keys.unread if _NOTES.search(key)}
    _pass_over_cache_scales(keys)
    nvfp4 = own.read_all(keys) + compressed_tensors.read_all(keys) + modelopt.read_all(keys, hi_first, layout)
    scaled = float8.read_all(keys)
    quantized: list[Nvfp4 | float8.Float8] = [*nvfp4, *scaled]
    _refuse_extras(keys, [source.key for source in quantized])

    state = {key: _unquantized(keys, key) for key in sorted(keys.unread)}
    # A 16-bit model may keep some modules in float32, and those may be most of what is not quantized.
    types = (tensor.dtype for tensor in state.values() if tensor.dtype in FLOATS.values())
    dtype = min(types, key=lambda each: each.itemsize, default=torch.bfloat16)
    state |= {source.key: Deferred.of(source, torch.float32) for source in quantized}
    state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return StoredWeights(state, dtype, bool(nvfp4), bool(quantized or declarations.config))


def _pass_over_cache_scales(keys: Keys) -> None:
    scales = {key for key in keys.unread if _CACHE_SCALES.search(key)}
    if scales and keys.declarations.has_quantized_cache:
        names = listed({key.rpartition(".")[2] for key in scales})
        warnings.warn(
            f"the KV cache stays unquantized, so the checkpoint's {names} are not needed", stacklevel=4
        )
        keys.unread -= scales


def _refuse_extras(keys: Keys, quantized: list[str]) -> None:
    """Whatever else lies beside a quantized weight would change the layer's results."""
    unscaled = [key for key in keys.unread if keys.headers[key].dtype in FLOAT8S]
    extras: set[str] = set()
    for key in quantized + unscaled:
        layer = key.removesuffix("weight")
        extras |= keys.unread_below(layer) - {key, f"{layer}bias", f"{layer}_bias"}
    if extras:
        raise refusal_of(extras)


def _unquantized(keys: Keys, key: str) -> Tensor:
    dtype, shape = keys.headers[key]
    if len(shape) >= 2 and (dtype in FLOATS or dtype in FLOAT8S):
        return Deferred.of(_Unquantized(key, shape, keys.files), FLOATS.get(dtype, torch.bfloat16))
    if len(shape) >= 2 and key.endswith(".weight"):
        raise keys.unknown_format(key)
    return keys.files[key]
