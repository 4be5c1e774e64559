"""Give one global scale to layers that an inference engine may join into one matrix.

vLLM keeps a single global scale for q, k and v, or for gate and up, and does not rescale the others. Each
family joins other layers, but always siblings with the same input. Sharing costs no accuracy, since block
scales have a wide range, so all siblings of one width share.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._layers.kinds import form_of, weight_names
from .selection import Layer

# No engine joins more, and a whole group is in memory at once.
_MOST_SIBLINGS = 16
# Weights that are this much smaller than a sibling's would get subnormal block scales.
_WIDEST_RATIO = 1024
_SCALE_OF_ZEROS = 2 * torch.finfo(torch.float32).tiny


def sibling_groups(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Return all the layers, in groups that share a global scale."""
    groups: dict[object, list[Layer]] = {}
    for layer in layers:
        # peft moves a layer into a wrapper that takes its name.
        parent, _, name = layer.names[0].removesuffix(".base_layer").rpartition(".")
        # Numbered layers follow each other, and a stack of experts is joined already.
        is_alone = name.isdigit() or weight_names(layer.module) != ("weight",)
        key = layer.module if is_alone else (parent, form_of(layer.module, "weight").shape[-1])
        groups.setdefault(key, []).append(layer)
    return [
        part
        for group in groups.values()
        for part in ([group] if len(group) <= _MOST_SIBLINGS else ([each] for each in group))
    ]


def shared_scales(own: Sequence[Tensor]) -> list[Tensor]:
    """Return the global scale for each sibling, given those that they would have alone."""
    if len(own) == 1:
        return list(own)
    scales = torch.stack([scale.to(own[0].device) for scale in own])
    largest = scales.max()
    can_share = (scales * _WIDEST_RATIO >= largest) | (scales <= _SCALE_OF_ZEROS)
    return [
        scale.to(each.device)
        for scale, each in zip(torch.where(can_share, largest, scales), own, strict=True)
    ]
