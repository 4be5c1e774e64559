"""The CUDA toolkit as pip has it: what to ask for, and where it lands."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from ..runtime import Version

# The wheels of earlier releases hold ptxas, but no nvcc.
FIRST_WITH_NVCC = Version(13, 0)
# From each release's crt/host_config.h, which is not yet here when pip must be told what to bring.
NEWEST_HOSTS = {
    Version(13, 0): {"gcc": 15, "clang": 20},
    Version(13, 1): {"gcc": 15, "clang": 21},
    Version(13, 2): {"gcc": 15, "clang": 21},
    Version(13, 3): {"gcc": 15, "clang": 21},
    Version(13, 4): {"gcc": 16, "clang": 22},
    Version(13, 5): {"gcc": 16, "clang": 22},
}
COMPILER_EXTRAS = ("nvcc", "cccl", "cudart", "crt", "nvvm")


class Component(NamedTuple):
    extra: str
    """Of the cuda-toolkit metapackage, which pins a matched set."""
    header: str
    stem: str
    """Of its package's name, and its folder under nvidia/ before all of a major release shared one."""
    major_in_13: int = 13
    """Some libraries are numbered on their own."""


LIBRARIES = {
    "cublas": Component("cublas", "cublas_v2.h", "cublas"),
    "cublasLt": Component("cublas", "cublasLt.h", "cublas"),
    "cufft": Component("cufft", "cufft.h", "cufft", 12),
    "cufile": Component("cufile", "cufile.h", "cufile", 1),
    "curand": Component("curand", "curand.h", "curand", 10),
    "cusolver": Component("cusolver", "cusolverDn.h", "cusolver", 12),
    "cusparse": Component("cusparse", "cusparse.h", "cusparse", 12),
    "nvJitLink": Component("nvjitlink", "nvJitLink.h", "nvjitlink"),
    "nvjpeg": Component("nvjpeg", "nvjpeg.h", "nvjpeg"),
    "nvrtc": Component("nvrtc", "nvrtc.h", "cuda_nvrtc"),
    **{
        f"npp{part}": Component("npp", "npp.h", "npp")
        for part in ("c", "ial", "icc", "idei", "if", "ig", "im", "ist", "isu", "itc", "s")
    },
}
CUDART = Component("cudart", "cuda_runtime.h", "cuda_runtime")


def requirement(release: Version | int, extras: Iterable[str]) -> str:
    return f"cuda-toolkit[{','.join(dict.fromkeys(extras))}]=={release}.*"


def runtime_requirement(component: Component, cuda: Version) -> str:
    """Any release for this major. The metapackage pins one, and torch may pin another beside it."""
    package = f"nvidia-{component.stem.replace('_', '-')}"
    by_major = {12: f"{package}-cu12", 13: f"{package}=={component.major_in_13}.*"}
    return by_major.get(cuda.major) or requirement(cuda.major, [component.extra])


def for_frontend(release: Version, extras: Sequence[str]) -> list[str]:
    """pip ignores the extras of a package that a build has already, as it has this one with torch.

    So then the packages that those extras stand for are asked for by name, except those that are here:
    torch brings some in other releases than the metapackage pins, and pip replaces none.
    """
    installed = _distribution("cuda-toolkit")
    have = installed and Version(*map(int, installed.version.split(".")[:2]))
    # Libraries may be of any release of the major; the compiler is of the one that was chosen.
    if not installed or not have or have.major != release.major or (have != release and "nvcc" in extras):
        return [requirement(release, extras)]
    wanted = (
        f"{each.name}{each.specifier}"
        for each in map(Requirement, installed.requires or [])
        if each.marker and any(each.marker.evaluate({"extra": extra}) for extra in extras)
        if not _distribution(each.name)
    )
    return list(dict.fromkeys(wanted))


def install_command(release: Version | int, extras: Iterable[str]) -> str:
    return f'pip install "{requirement(release, extras)}"'


def folder_of(component: Component, cuda: Version) -> str:
    """Relative to site-packages."""
    return f"nvidia/cu{cuda.major}" if cuda >= FIRST_WITH_NVCC else f"nvidia/{component.stem}"


def installed_folders(cuda: Version, kind: str) -> list[Path]:
    """The "include" or "lib" folders of this major release in the running environment."""
    relative = dict.fromkeys(folder_of(component, cuda) for component in (CUDART, *LIBRARIES.values()))
    return [path for site in _sites() for folder in relative if (path := site / folder / kind).is_dir()]


def installed_compilers() -> list[Path]:
    return [nvcc for site in _sites() for nvcc in sorted(site.glob("nvidia/cu*/bin/nvcc"), reverse=True)]


def extra_for_header(header: str) -> str | None:
    """The extra that brings a header such as curand_kernel.h."""
    return next((component.extra for name, component in LIBRARIES.items() if header.startswith(name)), None)


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _sites() -> list[Path]:
    # An isolated build has two: one for build-system.requires, one for what the hook asks for.
    return list(dict.fromkeys(Path(entry).resolve() for entry in sys.path))
