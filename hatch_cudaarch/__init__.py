"""Facts about CUDA architectures, and the targets that a list of GPUs needs.

>>> import hatch_cudaarch as ca
>>> ca.arch("12.1").shared_memory_per_block
101376
>>> ca.arch((12, 0)).supports("wgmma")
False
>>> [str(target) for target in ca.resolve("9.0;12.1", prefers=["fp4"])]
['sm_90', 'sm_121a']
"""

from __future__ import annotations

from collections.abc import Iterable

from .arches.choose import resolve_request
from .arches.formats import FORMATS
from .arches.model import Arch, Registry, check_features
from .arches.registry import load_registry
from .arches.request import parse_capability, parse_cuda, parse_request
from .errors import CudaArchError, suggest
from .runtime import Gpu, Needs, Target, Version, driver

__all__ = [
    "Arch",
    "CudaArchError",
    "Gpu",
    "Registry",
    "Target",
    "Version",
    "arch",
    "format_targets",
    "gpus",
    "load_registry",
    "resolve",
]


def arch(capability: str | float | tuple[int, int], registry: Registry | None = None) -> Arch:
    """One registry entry, by capability ("12.1", "sm_121", (12, 1)) or by product ("RTX 5090")."""
    registry = registry or load_registry()
    if isinstance(capability, tuple):
        return registry.arch(Version(*capability))
    return registry.arch(parse_capability(str(capability), registry))


def resolve(
    request: str | Iterable[str],
    *,
    requires: str | Iterable[str] = (),
    prefers: str | Iterable[str] = (),
    shared_memory: int | None = None,
    cuda: str | None = None,
    registry: Registry | None = None,
) -> list[Target]:
    """The targets for a list of GPUs. With `cuda`, that release must be able to build them."""
    registry = registry or load_registry()
    if shared_memory is not None and shared_memory < 0:
        raise CudaArchError(f"shared memory is a number of bytes, and cannot be {shared_memory}")
    needs = Needs(_listed(requires), _listed(prefers), shared_memory=shared_memory)
    check_features([*needs.requires, *needs.prefers], registry.features)
    parsed = parse_request(";".join(_listed(request)), registry)
    return resolve_request(parsed, needs, registry, None if cuda is None else parse_cuda(cuda))


def format_targets(targets: Iterable[Target], tool: str = "targets") -> str:
    """Targets as "nvcc", "torch", "cmake" or "flashinfer" reads them."""
    if tool not in FORMATS:
        raise CudaArchError(f'unknown format "{tool}"', suggest(tool, FORMATS))
    return FORMATS[tool](sorted(targets))


def gpus() -> tuple[Gpu, ...]:
    """The visible GPUs; none where there is no driver."""
    return driver().gpus


def _listed(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(map(str, value))
