from __future__ import annotations

from argparse import Namespace

from ..arches.model import check_features
from ..arches.registry import load_registry
from ..arches.request import parse_cuda
from .output import Report, arch_data, listed, table


def run(options: Namespace) -> Report:
    registry = load_registry(*options.overlays)
    features = listed(options.feature)
    check_features(features, registry.features)
    cuda = None if options.cuda is None else parse_cuda(options.cuda)
    arches = [
        arch
        for arch in registry.arches.values()
        if all(map(arch.supports, features)) and (cuda is None or arch.builds_with(cuda))
    ]
    rows = [("GPU", "generation", "family", "suffixes", "FP4", "CUDA", "products")]
    rows += [
        (
            str(arch.capability),
            arch.generation,
            arch.family or "-",
            ",".join(suffix for suffix in arch.suffixes if registry.has_suffix(arch, suffix, cuda)) or "-",
            "yes" if arch.supports("fp4") else "-",
            arch.cuda_range,
            ", ".join(arch.products) or "-",
        )
        for arch in arches
    ]
    return Report(list(map(arch_data, arches)), table(rows))
