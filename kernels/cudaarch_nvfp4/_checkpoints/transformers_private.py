"""Every undocumented part of transformers that saving calls. If a release breaks one, fix it here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def without_tied_copies(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    return remove_tied_weights_from_state_dict(state, model)


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and rearrange tensors as the family's checkpoints have them, which is what vLLM reads."""
    from transformers.core_model_loading import revert_weight_conversion

    published: dict[str, Tensor] = revert_weight_conversion(model, state)  # type: ignore[no-untyped-call, unused-ignore]
    return published


def only_renames(model: Any, names: Mapping[str, str | None]) -> bool:
    """Tell whether loading would rearrange none of these keys, and give each its name, if it has one here."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    known = dict.fromkeys(names.values(), True)
    for key, name in names.items():
        found, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if pattern is not None or name not in (None, found, key):
            return False
    return True


def saves_only_adapters(model: Any) -> bool:
    return bool(model._hf_peft_config_loaded)
