"""Make every file that the hook adds to a wheel."""

from __future__ import annotations

import posixpath
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from packaging.tags import sys_tags

from .. import shipped
from ..arches.request import Request, find_request
from ..errors import CudaArchError
from ..runtime import MANIFEST_NAME
from ..variables import setting
from .bindings import binding_of
from .config import Config
from .dependencies import complete_toolkit, missing_extras, wheel_requirements
from .host import find_host
from .library import Library
from .linker import installed_dependencies
from .manifest import Artifact, library_entry, manifest_text
from .nvidia_wheels import for_frontend
from .runner import Runner
from .selection import Selection, select
from .units import Context
from .verify import is_importable

SKIP_VARIABLE = "HATCH_CUDAARCH_SKIP"
LOADER_NAME = "_cudaarch.py"


class Built(NamedTuple):
    files: dict[str, Path]
    """By path in the wheel."""
    requirements: list[str]
    tag: str | None
    """None for a wheel that holds no binary."""


def is_skipped() -> bool:
    value = setting(SKIP_VARIABLE).lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise CudaArchError(f'{SKIP_VARIABLE}="{value}" must be 1 or 0')
    return value in ("1", "true", "yes", "on")


def select_for(config: Config) -> Selection:
    return select(config, find_request(config.registry, config.arches))


def requirements_to_build(config: Config) -> list[str]:
    if is_skipped():
        return []
    selection = select_for(config)
    extras = missing_extras(selection)
    return for_frontend(selection.cuda, extras) if extras else []


def build(config: Config, work: Path, report: Callable[[str], None]) -> Built:
    """`work` is an empty folder that must last until the wheel is written."""
    staged = work / "wheel"
    _stage_bundled(config, staged)
    if is_skipped():
        report(f"{SKIP_VARIABLE} is set: nothing is compiled")
        _stage_loaders(config, staged, None, None, list(config.requirements), {})
        return Built(_files_in(staged), list(config.requirements), None)

    selection = select_for(config)
    toolkit = complete_toolkit(selection)
    report("\n".join(selection.describe()))
    requirements = wheel_requirements(config, selection)
    host = find_host("CXX") if setting("CXX") else toolkit.host
    outputs = {}
    for plan in selection.plan.built_libraries:
        context = Context(plan, binding_of(plan.library, selection.torch), toolkit, host)
        outputs[_folder(staged, plan.library.package) / context.binding.file_name] = context
    Runner(config.registry, work, report).build(outputs)

    artifacts = {}
    for output, context in outputs.items():
        loader = _folder(staged, config.project.loader_package(context.library))
        artifacts[context.library.module] = Artifact(
            posixpath.relpath(output, loader),
            is_importable(output, context.library),
            tuple(installed_dependencies(context).values()),
            context.binding.torch,
        )
    entries = {
        plan.library.module: library_entry(plan, artifacts.get(plan.library.module, Artifact()))
        for plan in selection.plan.libraries
    }
    _stage_loaders(config, staged, selection.plan.request, toolkit.full_version, requirements, entries)
    report(f"verified against the plan: {', '.join(artifacts) or 'nothing was built'}")
    return Built(_files_in(staged), requirements, _tag(context.library for context in outputs.values()))


def _folder(staged: Path, package: str) -> Path:
    folder = staged.joinpath(*package.split("."))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _stage_bundled(config: Config, staged: Path) -> None:
    for package, source in config.bundled.items():
        for path in [*source.rglob("*.py"), *source.glob("py.typed")]:
            copy = _folder(staged, package) / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _stage_loaders(
    config: Config,
    staged: Path,
    request: Request | None,
    toolkit: str | None,
    requirements: list[str],
    entries: dict[str, Any],
) -> None:
    by_package: dict[str, dict[str, Any]] = {}
    for library in config.libraries:
        libraries = by_package.setdefault(config.project.loader_package(library), {})
        if library.module in entries:
            libraries[library.name] = entries[library.module]
    for package, libraries in by_package.items():
        folder = _folder(staged, package)
        shutil.copyfile(shipped.RUNTIME, folder / LOADER_NAME)
        (folder / MANIFEST_NAME).write_text(
            manifest_text(config, request, toolkit, requirements, libraries), encoding="utf-8"
        )


def _files_in(staged: Path) -> dict[str, Path]:
    return {path.relative_to(staged).as_posix(): path for path in sorted(staged.rglob("*")) if path.is_file()}


def _tag(libraries: Iterable[Library]) -> str:
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    oldest = [library.abi3 for library in libraries if library.binding != "c"]
    if not oldest:
        return f"py3-none-{platform}"
    if all(oldest):
        return f"cp{max(filter(None, oldest)).digits}-abi3-{platform}"
    best = next(iter(sys_tags()))
    return f"{best.interpreter}-{best.abi}-{platform}"
