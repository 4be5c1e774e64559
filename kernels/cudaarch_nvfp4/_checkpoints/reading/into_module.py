"""Load a checkpoint into a module that the caller has built."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from ..._format import Layout
from ..._layers import offloading
from ..._layers.kinds import dense_state, packed_modules, qualified
from ..._layers.module import PackedModule
from ..._models.conversion import DeviceLike
from .dialects.declarations import declared, quantization_config
from .files import Folder, TensorFiles, listed
from .filling import Filling, assign, default_device
from .fitting import fitted, without_padding
from .stored_weights import StoredWeights, stored_weights

Module = TypeVar("Module", bound=nn.Module)


def load_checkpoint(
    module: Module,
    path: str | os.PathLike[str],
    *,
    device: DeviceLike | None = None,
    prefix: str | None = None,
    hi_first: bool | None = None,
    layout: Layout | None = None,
    activations: bool | None = None,
    strict: bool = True,
) -> Module:
    """Fill `module` from a safetensors file or a folder of shards. Layers that are NVFP4 there stay so.

    The file may be from ComfyUI, LTX-2, ModelOpt, compressed-tensors or a converted model's `state_dict()`.
    An unquantized one is quantized as it is read. `module` may be on the meta device. `hi_first` and `layout`
    are needed only if an error asks for them. With `strict=False`, tensors of other modules are passed over.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if offloading.has_hooks(module):
        raise ValueError(
            "accelerate's hooks would bring back this module's old weights: load it before it is placed"
        )
    filling, path = (
        Filling(default_device(module) if device is None else device, activations),
        Path(path).expanduser(),
    )
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: load_checkpoint takes a local file or folder")
    folder = Folder(str(path))
    config = (folder.read_json("config.json") or {}) if path.is_dir() else {}
    quantization = quantization_config(folder, config) if path.is_dir() else {}
    with ExitStack() as closing:
        files = TensorFiles(folder.weight_files() if path.is_dir() else [path], closing)
        prefix = _find_prefix(module, files, path) if prefix is None else prefix and prefix.rstrip(".") + "."
        stored = stored_weights(
            files, declared(files, quantization, "model_type" in config), prefix, hi_first, layout
        )
        filling.check(stored, path)
        load_into(module, stored, filling, path, strict)
    return module


def _expected(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that the module has without NVFP4, with the parameters themselves in it."""
    expected = dense_state(module, module.state_dict(keep_vars=True))
    for prefix, layer in packed_modules(module):
        expected |= {qualified(prefix, name): getattr(layer, name) for name in layer.packed_names()}
    return expected


def _find_prefix(module: nn.Module, keys: Iterable[str], origin: object) -> str:
    """Return the prefix, such as "model.diffusion_model.", below which most of the module's layers are."""
    layers = {key.removesuffix(".weight") for key in _expected(module)}
    found: dict[str, set[str]] = {}
    for key in keys:
        components = key.split(".")
        for start in range(len(components)):
            for name in layers.intersection(
                ".".join(each) for each in (components[start:], components[start:-1])
            ):
                found.setdefault("".join(each + "." for each in components[:start]), set()).add(name)
    most = max(map(len, found.values()), default=0)
    best = sorted(prefix for prefix, names in found.items() if len(names) == most)
    if len(best) > 1:
        raise ValueError(
            f"{origin} has this module's layers below several prefixes: pass prefix= one of {listed(best)}"
        )
    return best[0] if best else ""


def load_into(
    module: nn.Module, stored: StoredWeights, filling: Filling, origin: object, strict: bool
) -> None:
    """Check every name and shape, and only then change the module."""
    expected, state = _expected(module), fitted(stored.state, module)
    state |= {
        key: without_padding(state[key], tensor.shape) for key, tensor in expected.items() if key in state
    }
    _check_fit(module, expected, state, origin, strict)
    for layer in {layer for _, layer in packed_modules(module)}:
        layer.unpack("meta")
    expected = _expected(module)
    # A tied weight is stored under one of its names.
    stored_names = {id(expected[key]): key for key in expected if key in state}
    values = {each: _like(expected[key], state[key]) for each, key in stored_names.items()}
    for key in list(expected):
        assign(module, key, values[id(expected.pop(key))])
    filling.fill(module, stored)


def _like(held: Tensor, stored: Tensor) -> Tensor:
    values = stored.to(held.dtype)
    return nn.Parameter(values, held.requires_grad) if isinstance(held, nn.Parameter) else values


def misfit(key: str, stored: Sequence[int], expected: Sequence[int], origin: object) -> ValueError:
    return ValueError(
        f"{key} is {tuple(stored)} in {origin} and {tuple(expected)} in the model: "
        "check that the config is the checkpoint's own, and that no tensor is missing"
    )


def _check_fit(
    module: nn.Module,
    expected: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    origin: object,
    strict: bool,
) -> None:
    present = {id(tensor) for key, tensor in expected.items() if key in state}
    if missing := [key for key, tensor in expected.items() if id(tensor) not in present]:
        raise ValueError(
            f"{origin} lacks {listed(missing)}. Its names look like {listed(state, 2)}: "
            "build the module that it was saved from, or pass prefix="
        )
    for key in expected.keys() & state.keys():
        if state[key].shape != expected[key].shape:
            raise misfit(key, state[key].shape, expected[key].shape, origin)
    if strict and (unexpected := state.keys() - expected.keys()):
        raise ValueError(
            f"{origin} holds {listed(unexpected)}, for which the module has no place: "
            "pass strict=False if they belong to other modules"
        )
    if empty := [key for key, tensor in _unstored_buffers(module, expected) if tensor.is_meta]:
        raise ValueError(
            f"{listed(empty)} would stay on the meta device, since no checkpoint holds them: build the "
            'module under accelerate.init_empty_weights(), not torch.device("meta")'
        )


def _unstored_buffers(module: nn.Module, expected: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that a module computes when it is built, such as rotary frequencies."""
    for prefix, layer in module.named_modules():
        packed = layer.packed_buffers() if isinstance(layer, PackedModule) else {}
        for name, buffer in layer.named_buffers(recurse=False):
            if (key := qualified(prefix, name)) not in expected and name not in packed:
                yield key, buffer
