"""The hook's settings, read strictly."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .. import shipped
from ..arches.model import Registry
from ..arches.registry import load_registry
from ..errors import CudaArchError, suggest
from ..tables import Table, read_toml
from .library import Library, read_libraries

TABLE = "tool.hatch.build.hooks.cudaarch"
HATCHLING_KEYS = (
    "dependencies",
    "require-runtime-dependencies",
    "require-runtime-features",
    "enable-by-default",
)
HOOK_KEYS = ("arches", "bundled", "cuda", "registry", "libraries", "library-files")


class Project(NamedTuple):
    """What the build needs to know of the project around the settings."""

    root: Path
    name: str
    packages: Mapping[str, Path]
    """The source folder of each package that the wheel ships, by dotted name; the main one first."""
    requirements: tuple[str, ...] = ()

    @property
    def identifier(self) -> str:
        return re.sub(r"\W+", "_", self.name.lower())

    def loader_package(self, library: Library) -> str:
        """Never the root of site-packages, where two wheels' loaders would collide."""
        return library.package or next(iter(self.packages), f"{self.identifier}_cudaarch")


@dataclass(frozen=True)
class Config:
    project: Project
    registry: Registry
    arches: str
    cuda: SpecifierSet
    libraries: tuple[Library, ...]
    bundled: Mapping[str, Path]
    """The folder whose Python files make each bundled package, by dotted name."""
    requirements: tuple[str, ...]
    """What the Python side of those libraries imports."""


def read_config(data: Mapping[str, Any], project: Project, *overlays: str) -> Config:
    table = Table(data, f"[{TABLE}]", (*HOOK_KEYS, *HATCHLING_KEYS))
    overlay = project.root / table.text("registry") if "registry" in table else None
    registry = load_registry(*overlays, project_overlay=overlay)
    libraries = list(read_libraries(table, f"{TABLE}.libraries", "", project.root, registry))

    files = [_library_file(table, name, project) for name in table.texts("library-files")]
    is_empty = not libraries and not files
    available = shipped.bundled_libraries()
    bundled = {}
    for name in table.texts("bundled") if "bundled" in table or not is_empty else available:
        if name not in available:
            raise table.error("bundled", f'holds "{name}", which is not bundled', suggest(name, available))
        bundled[f"{_main_package(project)}.{name}"] = available[name]
    files += [(package, folder / "library.toml") for package, folder in bundled.items()]

    requirements: list[str] = []
    for package, path in files:
        declared = Table(read_toml(path), str(path), ("libraries", "dependencies"))
        libraries += read_libraries(declared, "libraries", package, path.parent, registry)
        requirements += declared.texts("dependencies")
    if not libraries:
        raise CudaArchError(f"[{TABLE}] has nothing to build", "declare a library, or remove `bundled = []`")
    _check_places(libraries, project)
    arches = ";".join(table.texts("arches"))
    return Config(project, registry, arches, _cuda(table), tuple(libraries), bundled, tuple(requirements))


def _check_places(libraries: list[Library], project: Project) -> None:
    tops = sorted({package.partition(".")[0] for package in project.packages})
    taken: dict[tuple[str, str], Library] = {}
    for library in libraries:
        top = library.package.partition(".")[0]
        if top and tops and top not in tops:
            raise CudaArchError(
                f'library {library.module} is in "{top}", which the wheel does not ship', suggest(top, tops)
            )
        if library.module in project.packages:
            raise CudaArchError(
                f"library {library.module} has the name of a package", f'call it "{library.module}._ops"'
            )
        other = taken.setdefault((project.loader_package(library), library.name), library)
        if other is not library:
            raise CudaArchError(
                f"libraries {other.module} and {library.module} would share a name", "rename one"
            )


def _main_package(project: Project) -> str:
    if not project.packages:
        raise CudaArchError(
            f"the bundled kernels go into a package, and the wheel of {project.name} has none",
            f"create {project.identifier}/__init__.py, or set `packages` in [tool.hatch.build.targets.wheel]",
        )
    return next(iter(project.packages))


def _library_file(table: Table, name: str, project: Project) -> tuple[str, Path]:
    path = project.root / name
    for package, folder in project.packages.items():
        if folder == path.parent:
            return package, path
    raise table.error("library-files", f'holds "{name}", which is not in a package of the wheel')


def _cuda(table: Table) -> SpecifierSet:
    text = table.text("cuda", "")
    try:
        specifiers = SpecifierSet(text)
    except InvalidSpecifier:
        raise table.wrong_type("cuda", 'a version specifier such as ">=12.8" or "==13.*"') from None
    if re.search(r"[0-9]\.[0-9]+\.0*[1-9]", text):
        raise table.error(
            "cuda", "names a patch release, which nvcc does not report", "give major.minor alone"
        )
    return specifiers
