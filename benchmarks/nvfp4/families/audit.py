"""Find layers that the conversion may have misjudged, going by shapes where the package goes by names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from cudaarch_nvfp4 import ConversionReport
from shrinking import EXPERTS


def audit(original: Any, report: ConversionReport) -> dict[str, list[str]]:
    def scores_experts(name: str) -> bool:
        return getattr(original.get_submodule(name), "out_features", None) == EXPERTS

    def left_as(word: str) -> list[str]:
        return [name for name, reason in report.skipped.items() if f" {word}," in reason]

    parameters = dict(original.named_parameters())
    stacks = [
        key
        for key, each in parameters.items()
        if each.ndim == 3 and min(each.shape[1:]) >= 16 and (len(each) == EXPERTS or "expert" in key)
    ]
    # Dbrx joins its experts in one matrix.
    stacks += [
        key
        for key, each in parameters.items()
        if each.ndim == 2 and "expert" in key and not key.endswith(("weight", "bias"))
    ]
    has_experts = bool(stacks) or any("expert" in key for key in parameters)
    found = {
        "router converted": [name for name in report.converted if has_experts and scores_experts(name)],
        "left as a router, but scores no experts": [
            name for name in left_as("router") if not scores_experts(name)
        ],
        "left as an adapter": left_as("adapter"),
        "experts not converted": [key for key in stacks if key.rpartition(".")[0] not in report.converted],
    }
    return {finding: _without_numbers(names) for finding, names in found.items() if names}


def _without_numbers(names: Iterable[str]) -> list[str]:
    return sorted({re.sub(r"\d+\b", "*", name) for name in names})
