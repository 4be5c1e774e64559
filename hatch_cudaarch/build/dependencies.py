"""The toolkit's libraries and headers that a library uses, at build time and once installed."""

from __future__ import annotations

from pathlib import Path

from packaging.requirements import Requirement

from ..errors import CudaArchError
from ..runtime import Version
from . import nvidia_wheels
from .bindings import TORCH_COMPONENTS
from .config import Config
from .library import Library
from .nvidia_wheels import COMPILER_EXTRAS, CUDART, LIBRARIES, Component
from .selection import Selection
from .toolkit import Toolkit


def linked_components(library: Library) -> dict[str, Component]:
    """The toolkit's shared libraries that it links. With torch, both must use one CUDA runtime."""
    runtime = {"cudart": CUDART} if library.binding == "torch" else {}
    return runtime | {name: LIBRARIES[name] for name in library.link if name in LIBRARIES}


def shared_library(name: str, cuda: Version, toolkit: Toolkit | None) -> Path | None:
    """By the name that the dynamic linker will look for. pip's wheels have no other."""
    folders = [*(toolkit.library_dirs if toolkit else []), *nvidia_wheels.installed_folders(cuda, "lib")]
    files = (path for folder in folders for path in folder.glob(f"lib{name}.so.*") if len(path.suffixes) == 2)
    return next(files, None)


def extra_include_dirs(toolkit: Toolkit) -> list[Path]:
    """pip's headers, for those that the toolkit lacks."""
    folders = nvidia_wheels.installed_folders(toolkit.version, "include")
    return [folder for folder in folders if folder not in toolkit.include_dirs]


def missing_files(selection: Selection) -> dict[str, str]:
    """Each header or library that is needed and not there, and the extra that brings it."""
    toolkit = selection.toolkit
    folders = nvidia_wheels.installed_folders(selection.cuda, "include")
    missing = {}
    for library, _ in selection.plan.built_libraries:
        linked = linked_components(library)
        included = [LIBRARIES[name] for name in TORCH_COMPONENTS] if library.binding == "torch" else []
        for component in [*linked.values(), *included]:
            in_toolkit = toolkit and toolkit.header(component.header)
            if not in_toolkit and not any((folder / component.header).is_file() for folder in folders):
                missing[component.header] = component.extra
        for name, component in linked.items():
            if not shared_library(name, selection.cuda, toolkit):
                missing[f"lib{name}.so"] = component.extra
    return missing


def missing_extras(selection: Selection) -> list[str]:
    """What pip must add to the build environment."""
    compiler = () if selection.toolkit else COMPILER_EXTRAS
    return [*compiler, *missing_files(selection).values()]


def complete_toolkit(selection: Selection) -> Toolkit:
    """The toolkit, once pip has had its chance to bring what was missing."""
    if not (extras := missing_extras(selection)) and selection.toolkit:
        return selection.toolkit
    remedy = f"run: {nvidia_wheels.install_command(selection.cuda, extras)}"
    if selection.toolkit is None:
        reasons = (line for refusal in selection.passed_over for line in (refusal.headline, *refusal.details))
        raise CudaArchError("there is no CUDA toolkit here that can build this", *reasons, remedy)
    raise CudaArchError(f"{selection.toolkit} lacks {', '.join(missing_files(selection))}", remedy)


def wheel_requirements(config: Config, selection: Selection) -> list[str]:
    """What the installed wheel needs in order to load."""
    libraries = [planned.library for planned in selection.plan.built_libraries]
    requirements = list(config.requirements)
    if (torch := selection.torch) and any(library.binding == "torch" for library in libraries):
        for declared in map(Requirement, config.project.requirements):
            applies = declared.name.lower() == "torch" and (not declared.marker or declared.marker.evaluate())
            if applies and not declared.specifier.contains(torch.version, prereleases=True):
                raise CudaArchError(
                    f'the build environment has torch {torch.version}, and the project requires "{declared}"',
                    "put the same requirement in `requires` of [build-system]",
                )
        requirements.append(f"torch=={torch.release}.*")
    linked = (LIBRARIES[name] for library in libraries for name in library.link if name in LIBRARIES)
    requirements += (nvidia_wheels.runtime_requirement(component, selection.cuda) for component in linked)
    return list(dict.fromkeys(requirements))
