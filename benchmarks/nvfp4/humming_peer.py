"""Run Humming on our weights, with its default settings."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor


def layer_of(weights: Sequence[nvfp4.QuantizedTensor]) -> HummingLayer:
    """Make a dense layer from one matrix, or experts from several."""
    parts = [each.repack(hi_first=False, layout="linear") for each in weights]
    (rows, cols), experts = parts[0].shape, len(parts) if len(parts) > 1 else 0
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(
        shape_n=rows, shape_k=cols, weight_config=config, num_experts=experts, torch_dtype=torch.bfloat16
    ).cuda()
    stored = {
        "weight": [each.data for each in parts],
        "weight_scale": [each.scales for each in parts],
        "weight_scale_2": [each.global_scale.view(() if experts else 1) for each in parts],
    }
    layer.load_from_tensors({key: torch.stack(each) if experts else each[0] for key, each in stored.items()})
    layer.transform()
    return layer


def _default_tuning(layer: HummingLayer, kind: str, rows: int) -> dict[str, Any]:
    """Naming Humming's own choice for these rows saves it compiling its kernels for all others."""
    ranges = get_heuristics_config(layer.humming_config, gemm_type=kind)
    return next(config for least, most, config in ranges if least < rows <= most)


def dense(layer: HummingLayer, x: Tensor) -> Callable[[HummingLayer], Tensor]:
    """Return the product with `x` for layers like this one."""
    tuning = json.dumps(_default_tuning(layer, "dense", len(x)))
    return lambda each: each(x, tuning_config=tuning)


def routed(layer: HummingLayer, x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
    """Return the product with these routes. Humming wants them sorted, which is done here and not timed."""
    tuning = _default_tuning(layer, "indexed", ids.numel())
    *_, order, experts, padded = generate_moe_tensors(
        ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    rows = x.flatten(0, -2)
    return partial(
        layer,
        rows,
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=padded,
        top_k=ids.numel() // len(rows),
        compute_config=json.dumps({"gemm_type": "indexed"}),
        tuning_config=json.dumps(tuning),
    )
