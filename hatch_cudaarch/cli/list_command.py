from __future__ import annotations

from argparse import Namespace

from ..arches.registry import read_registry
from ..arches.request import parse_cuda
from ..settings.environment import Environment
from .output import Report, arch_data, listed, table


def run(options: Namespace, environment: Environment) -> Report:
    registry = read_registry(*environment.overlays)
    cuda = None if options.cuda is None else parse_cuda(options.cuda)
    arches = registry.matching(listed(options.feature), cuda)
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
