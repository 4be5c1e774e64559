"""Decide which of a model's layers to convert, and give the reason for each that is left."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from .._checks import FLOATS
from .._format import BLOCK
from .._layers.experts import PackedExperts
from .._layers.kinds import form_of, kind_of, weight_names
from .._layers.module import PackedModule

_ROUTER_CLASS = re.compile(r"Router|Gating$|MoE?Gate$|MoeGate$")
_GATE_NAMES = ("gate", "shared_expert_gate")
_ADAPTER_NAMES = ("lora_*", "*_lora", "modules_to_save", "adapters")
_FLOAT32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
# These models change some of their weights in place when they run.
_REWRITTEN_LAYERS = {"RwkvModel": ("attention.output", "feed_forward.value")}


class Layer(NamedTuple):
    module: nn.Module
    names: list[str]
    """A model may hold one module under several names."""


class Selection(NamedTuple):
    chosen: list[Layer]
    skipped: dict[str, str]


def matches(name: str, pattern: str) -> bool:
    """Match whole components of a dotted name: "layers.1" matches "model.layers.1.mlp", not "layers.10"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def layers_of(model: nn.Module) -> list[Layer]:
    """Return the modules of a kind that can be converted."""
    layers: dict[int, Layer] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if kind_of(module):
            layers.setdefault(id(module), Layer(module, [])).names.append(name)
    return list(layers.values())


def holders_in(model: nn.Module) -> dict[int, list[str]]:
    """Return the names of each parameter, by its id."""
    holders: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[id(parameter)].append(name)
    return holders


def obstacle(
    layer: Layer, holders: dict[int, list[str]], tensor_type: type[Tensor] = nn.Parameter
) -> str | None:
    """Say why a layer cannot be converted, whatever the caller asks for."""
    module = layer.module
    if isinstance(module, PackedModule):
        return "it is NVFP4 already"
    own_parameters = dict(module.named_parameters(recurse=False))
    for name in weight_names(module):
        weight = own_parameters.get(name)
        if weight is None:
            return f"its {name} is not a parameter: it is computed, or another library has quantized it"
        if type(weight) not in (nn.Parameter, tensor_type):
            return f"its {name} is a {type(weight).__name__}, not a plain parameter"
        if weight.dtype not in FLOATS:
            return f"its {name} is {weight.dtype}"
        if (
            weight.ndim != (3 if issubclass(kind_of(module) or object, PackedExperts) else 2)
            or not weight.numel()
        ):
            return f"its {name} has the shape {tuple(weight.shape)}"
        if (features := form_of(module, name).shape[-1]) % BLOCK:
            return f"its {features} input features are not a multiple of {BLOCK}"
        for holder in holders[id(weight)]:
            if holder.rpartition(".")[0] not in layer.names:
                return f"its {name} is shared with {holder}, so a quantized copy would add memory"
    return None


def _ancestors(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module around a layer, outermost first, with the layer's name within it."""
    components = name.split(".")
    for depth, component in enumerate(components):
        yield model, ".".join(components[depth:])
        model = model.get_submodule(component)


def _is_router(parent: nn.Module, child: str) -> bool:
    if "router" in child or _ROUTER_CLASS.search(type(parent.get_submodule(child)).__name__):
        return True
    return child in _GATE_NAMES and any("expert" in sibling for sibling, _ in parent.named_children())


def _caution(model: nn.Module, name: str, lm_head: bool) -> str | None:
    """Say why a layer is better left, unless the caller names it."""
    layer = model.get_submodule(name)
    for ancestor, inner in _ancestors(model, name):
        child, attributes = inner.partition(".")[0], vars(type(ancestor)) | vars(ancestor)
        for attribute in _FLOAT32_LISTS:
            if any(matches(f"{inner}.weight", kept) for kept in getattr(ancestor, attribute, None) or ()):
                return f"the model lists it in {attribute}"
        if any(matches(inner, pattern) for pattern in _REWRITTEN_LAYERS.get(type(ancestor).__name__, ())):
            return "the model changes its weight when it runs"
        if child == "base_layer" and "parameter_name" in attributes:
            return "peft adds a LoRA to its parameters, which must stay plain for that"
        is_adapter = child in getattr(ancestor, "adapter_layer_names", ())
        if is_adapter or any(matches(child, pattern) for pattern in _ADAPTER_NAMES):
            return "it belongs to an adapter, which stays trainable"
        if _is_router(ancestor, child):
            return "it is a router, where rounding would change the choice of experts"
        is_output = "get_output_embeddings" in attributes and ancestor.get_output_embeddings() is layer  # type: ignore[operator]
        if not lm_head and (is_output or child == "lm_head"):
            return "the output layer loses the most accuracy; lm_head=True converts it"
    return None


def _patterns(argument: str, given: str | Iterable[str], names: Sequence[str]) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes names or shell patterns, not {type(pattern).__name__}")
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"{argument}={pattern!r} matches no layer; names look like {list(names[-3:])}")
    return patterns


def select(
    model: nn.Module,
    skip: str | Iterable[str],
    include: str | Iterable[str] | None,
    lm_head: bool,
    tensor_type: type[Tensor] = nn.Parameter,
) -> Selection:
    """`tensor_type` is a subclass that also counts as a plain parameter."""
    layers, holders = layers_of(model), holders_in(model)
    names = [name for layer in layers for name in layer.names]
    if "" in names:
        raise TypeError("quantize_model converts layers inside a model: for one layer use Linear.from_linear")
    # A pattern may name a module that would be left anyway, such as a router that is no nn.Linear.
    skip = _patterns(
        "skip", skip, [key.rpartition(".")[0] for keys in holders.values() for key in keys] + names
    )
    include = None if include is None else _patterns("include", include, names)

    def reason_to_leave(layer: Layer) -> str | None:
        for pattern in skip:
            if any(matches(name, pattern) for name in layer.names):
                return f"it matches skip={pattern!r}"
        if include is not None and not any(matches(name, each) for name in layer.names for each in include):
            return "it does not match include"
        is_named = any(f".{name}".endswith(f".{each}") for name in layer.names for each in include or ())
        cautions = (_caution(model, name, lm_head) for name in layer.names if not is_named)
        return obstacle(layer, holders, tensor_type) or next(filter(None, cautions), None)

    selection = Selection([], {})
    for layer in layers:
        if reason := reason_to_leave(layer):
            selection.skipped.update(dict.fromkeys(layer.names, reason))
        else:
            selection.chosen.append(layer)
    return selection
