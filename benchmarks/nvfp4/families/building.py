"""List the families of a library, and build a tiny model of one."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from inputs import Inputs, for_diffusers, for_transformers, has_media, takes_media
from outputs import describe, run
from overrides import OVERRIDES
from shrinking import EXPERTS, PLANS, Plan, shrink
from transformers.models.auto import modeling_auto

_MOST_PARAMETERS = 20e6
_PREFERRED_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


class Tiny(NamedTuple):
    model: Any
    inputs: Inputs | None
    remark: str = ""
    """This says why there are no inputs, or why they are only text."""


def families(library: str) -> dict[str, str]:
    """Return the name of each family's class."""
    if library == "diffusers":
        classes = {name: getattr(diffusers.models, name) for name in dir(diffusers.models)}
        return {
            name: name
            for name, each in classes.items()
            if inspect.isclass(each) and diffusers.ModelMixin in each.__mro__[1:]
        }
    preferred = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _PREFERRED_TASKS]
    others = [name for name in vars(modeling_auto) if name.startswith("MODEL_FOR") and name.endswith("NAMES")]
    found: dict[str, str] = {}
    for mapping in (*preferred, "MODEL_MAPPING_NAMES", *others):
        for family, names in getattr(modeling_auto, mapping).items():
            found.setdefault(family, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def build(library: str, family: str, class_name: str) -> Tiny:
    """Return the first plan's model that runs on all its kinds of input, or else the best of the others."""
    built, errors = [], []
    for plan in PLANS:
        try:
            model = _construct(library, family, class_name, plan)
        except Exception as error:
            errors.append(error)
            continue
        guesses = for_diffusers(model, plan.width) if library == "diffusers" else for_transformers(model)
        tiny = _with_inputs(model, guesses)
        if not tiny.remark:
            return tiny
        built.append(tiny)
    if not built:
        raise errors[0]
    return max(built, key=lambda tiny: tiny.inputs is not None)


def _merged(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {
        key: _merged(config[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return {**config, **changes, **nested}


def _construct(library: str, family: str, class_name: str, plan: Plan) -> Any:
    overrides = OVERRIDES.get(family, {})
    if library == "diffusers":
        model_class = getattr(diffusers.models, class_name)
        arguments = inspect.signature(model_class).parameters.items()
        defaults = {name: None if each.default is each.empty else each.default for name, each in arguments}
        args, kwargs = (), _merged(shrink(defaults, plan), overrides)
    else:
        model_class, config_class = getattr(transformers, class_name), transformers.CONFIG_MAPPING[family]
        config = config_class.from_dict(_merged(shrink(config_class().to_dict(), plan), overrides))
        args, kwargs = (config,), {}
    with torch.device("meta"):
        skeleton = model_class(*copy.deepcopy(args), **kwargs)
    if (count := sum(each.numel() for each in skeleton.parameters())) > _MOST_PARAMETERS:
        name, largest = max(skeleton.named_parameters(), key=lambda item: item[1].numel())
        raise ValueError(f"{count} parameters are too many: {name} is {tuple(largest.shape)}")
    torch.manual_seed(0)
    model = model_class(*args, **kwargs).float().eval()
    with torch.no_grad():
        _randomize(model)
    return model


def _randomize(model: Any) -> None:
    """Biases and gates start at zero, and weights so small that a wrong layer would not show."""
    for name, parameter in model.named_parameters():
        # Frozen tables of positions are computed again when the model is loaded.
        if not parameter.requires_grad or not parameter.numel():
            continue
        is_stack = parameter.ndim == 3 and len(parameter) == EXPERTS
        if parameter.ndim >= 2 and "A_log" not in name:
            fan_in = parameter.shape[-1] if is_stack else parameter[0].numel()
            parameter.normal_(std=0.7 * fan_in**-0.5)
        else:
            is_unset = not parameter.isfinite().all() or parameter.abs().max() > 1e4
            (parameter.zero_() if is_unset else parameter).add_(0.1 * torch.randn_like(parameter))
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0


@torch.no_grad()
def _with_inputs(model: Any, guesses: Iterator[Inputs]) -> Tiny:
    errors: list[str] = []
    try:
        for inputs in guesses:
            try:
                outputs = run(model, inputs)
            except Exception as error:
                errors.append(describe(error))
                continue
            if outputs and not any(each.isnan().any() for each in outputs):
                lacks_media = takes_media(model) and not has_media(inputs)
                return Tiny(model, inputs, f"text only: {errors[:1]}" if lacks_media else "")
            errors.append("the output is empty or NaN")
    except Exception as error:
        errors.append(describe(error))
    return Tiny(model, None, " | ".join(list(dict.fromkeys(errors))[:4]) or "no argument is known")
