"""Load and validate the registry and its overlays."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import shipped
from ..errors import CudaArchError, suggest
from ..runtime import SUFFIXES, Version
from ..tables import Table, read_toml
from ..variables import setting
from .model import Arch, Feature, Registry, Suffix, check_features

FORMAT = 1
OVERLAY_VARIABLE = "HATCH_CUDAARCH_REGISTRY"
SECTION_KEYS = {
    "suffix": ("description", "min-cuda"),
    "feature": ("description", "probe"),
    "arch": (
        "generation",
        "family",
        "products",
        "min-cuda",
        "max-cuda",
        "renamed-to",
        "jetson",
        "shares-code-from-cuda",
        "suffixes",
        "shared-memory-per-block",
        "shared-memory-per-sm",
        "threads-per-sm",
        "features",
    ),
}


def load_registry(*overlays: str | os.PathLike[str], project_overlay: Path | None = None) -> Registry:
    """The registry, overlaid in turn by the project's file, HATCH_CUDAARCH_REGISTRY and `overlays`."""
    paths = [shipped.REGISTRY, project_overlay, setting(OVERLAY_VARIABLE), *overlays]
    sections: dict[str, dict[str, Table]] = {section: {} for section in SECTION_KEYS}
    for path in filter(None, paths):
        for section, name, entry in _entries(Path(path).expanduser()):
            earlier = sections[section].get(name)
            sections[section][name] = _overlaid(earlier, entry) if earlier else entry

    features = {
        name: Feature(entry.text("description"), entry.text("probe"))
        for name, entry in sections["feature"].items()
    }
    suffixes = {
        name: Suffix(entry.text("description"), entry.version("min-cuda"))
        for name, entry in sections["suffix"].items()
    }
    entries = {Version.parse(name): entry for name, entry in sections["arch"].items()}
    arches = {
        capability: _arch(capability, entries[capability], tuple(features)) for capability in sorted(entries)
    }
    for capability, arch in arches.items():
        if arch.renamed_to and arch.renamed_to not in arches:
            raise entries[capability].error(
                "renamed-to", f"names {arch.renamed_to}, which is not in the registry"
            )
    return Registry(arches, features, suffixes)


_NAME_RULES = {
    "suffix": ("|".join(SUFFIXES[1:]), "nvcc's suffixes are a and f"),
    "feature": (r"[a-z][a-z0-9]*(-[a-z0-9]+)*", "use lower-case letters, digits and hyphens"),
    "arch": (r"[1-9][0-9]{0,2}\.[0-9]", 'write the capability as in [arch."12.1"]'),
}


def _entries(path: Path) -> Iterator[tuple[str, str, Table]]:
    content = read_toml(path)
    if (found := Table(content, str(path)).count("format") or FORMAT) > FORMAT:
        raise CudaArchError(
            f"{path} has format {found}, and this release reads {FORMAT}", "update hatch-cudaarch"
        )
    top = Table(content, str(path), ["format", *SECTION_KEYS])
    for section, keys in SECTION_KEYS.items():
        pattern, rule = _NAME_RULES[section]
        for name, data in _with_dots_restored(top.table(section).data):
            where = f'[{section}."{name}"] of {path}'
            if not re.fullmatch(pattern, name):
                raise CudaArchError(f"{where} has a name that cannot be used", rule)
            yield section, name, Table(data, where, keys)


def _with_dots_restored(section: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted [arch.12.1] as table 1 inside table 12."""
    for name, data in section.items():
        if name.isdigit() and isinstance(data, dict) and data and all(map(str.isdigit, data)):
            yield from ((f"{name}.{minor}", entry) for minor, entry in data.items())
        else:
            yield name, data


def _overlaid(earlier: Table, later: Table) -> Table:
    merged = {**earlier.data, **later.data}
    if "features" in merged:
        # Feature by feature: adding one must not take a fast path away.
        merged["features"] = {**earlier.table("features").data, **later.table("features").data}
    return Table(merged, later.where)


def _arch(capability: Version, entry: Table, known_features: tuple[str, ...]) -> Arch:
    suffixes = entry.texts("suffixes")
    for suffix in suffixes:
        if suffix not in SUFFIXES[1:]:
            raise entry.error("suffixes", f'holds "{suffix}"', suggest(suffix, SUFFIXES[1:]))
    listed = entry.table("features")
    check_features(listed.data, known_features, f" in {entry.where}")
    features = {name: suffix for name, suffix in listed.data.items() if suffix is not False}
    for name, suffix in features.items():
        if suffix not in ("", *suffixes):
            raise listed.wrong_type(name, f'"" or one of this entry\'s suffixes {list(suffixes)}')
    arch = Arch(
        capability=capability,
        generation=entry.text("generation"),
        family=entry.text("family", None if "f" in suffixes else ""),
        products=entry.texts("products"),
        min_cuda=entry.version("min-cuda"),
        max_cuda=entry.optional_version("max-cuda"),
        renamed_to=entry.optional_version("renamed-to"),
        jetson=entry.flag("jetson"),
        shares_code_from_cuda=entry.optional_version("shares-code-from-cuda"),
        suffixes=suffixes,
        shared_memory_per_block=entry.count("shared-memory-per-block"),
        shared_memory_per_sm=entry.count("shared-memory-per-sm"),
        threads_per_sm=entry.count("threads-per-sm"),
        features=features,
        known_features=known_features,
    )
    if arch.family and not re.fullmatch(r"[0-9]+\.x", arch.family):
        raise entry.wrong_type("family", f'written like "{capability.major}.x"')
    if arch.max_cuda and arch.max_cuda < arch.min_cuda:
        raise entry.error("max-cuda", f"is below min-cuda ({arch.min_cuda})")
    per_block, per_sm = arch.shared_memory_per_block, arch.shared_memory_per_sm
    if per_block and per_sm and per_block > per_sm:
        raise entry.error("shared-memory-per-block", "is above shared-memory-per-sm", "both are in bytes")
    return arch
