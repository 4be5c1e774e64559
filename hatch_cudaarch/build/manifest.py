"""Write `_cudaarch.json`, which runtime.py reads. It holds no machine paths and no times."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..arches.model import Arch
from ..arches.request import Request
from ..runtime import MANIFEST_FORMAT
from .config import Config
from .plan import LibraryPlan, PartPlan
from .torch_install import Torch


class Artifact(NamedTuple):
    """How the loader opens a built library."""

    file: str | None = None
    """Relative to the manifest; None for a library that no requested GPU can use."""
    importable: bool = False
    preload: tuple[str, ...] = ()
    torch: Torch | None = None


def plan_entry(plan: LibraryPlan) -> dict[str, Any]:
    own, *parts = plan.parts
    return {
        "module": plan.library.module,
        "binding": plan.library.binding,
        **_part_entry(own),
        "parts": [{"name": part.part.name, **_part_entry(part)} for part in parts],
    }


def library_entry(plan: LibraryPlan, artifact: Artifact) -> dict[str, Any]:
    torch = artifact.torch
    return {
        **plan_entry(plan),
        "file": artifact.file,
        "importable": artifact.importable,
        "preload": artifact.preload,
        "torch": {"release": torch.release, "cuda": str(torch.cuda.major)} if torch and torch.cuda else None,
    }


def manifest_text(
    config: Config,
    request: Request | None,
    toolkit: str | None,
    requirements: list[str],
    libraries: Mapping[str, Any],
) -> str:
    """With no request, the build was skipped."""
    content = {
        "format": MANIFEST_FORMAT,
        "project": config.project.name,
        "skipped": request is None,
        "request": request
        and {"text": request.text, "source": request.source, "items": list(map(str, request.items))},
        "toolkit": toolkit,
        "requirements": requirements,
        "libraries": libraries,
        "features": list(config.registry.features),
        "arches": {str(capability): _arch_entry(arch) for capability, arch in config.registry.arches.items()},
    }
    return json.dumps(content, indent=1) + "\n"


def _part_entry(plan: PartPlan) -> dict[str, Any]:
    needs = plan.part.needs
    return {
        "targets": list(map(str, plan.targets)),
        "omitted": {str(capability): reason for capability, reason in plan.omitted.items()},
        "requires": needs.requires,
        "prefers": needs.prefers,
        "only": list(map(str, needs.only)),
        "shared-memory": needs.shared_memory,
        "optional": needs.optional,
    }


def _arch_entry(arch: Arch) -> dict[str, Any]:
    return {
        "family": arch.family,
        "features": arch.features,
        "shared-memory-per-block": arch.shared_memory_per_block,
        "jetson": arch.jetson,
        "shares-code-from-cuda": arch.shares_code_from_cuda and str(arch.shares_code_from_cuda),
        "renamed-to": arch.renamed_to and str(arch.renamed_to),
    }
