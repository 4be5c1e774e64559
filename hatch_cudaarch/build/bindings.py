"""What each binding adds to a build: c (ctypes), python (the C API, pybind11) and torch."""

from __future__ import annotations

import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import CudaArchError
from .library import Library
from .torch_install import Torch, package_folder

DEFAULT_STANDARD = 17
# ATen/cuda/CUDAContext.h includes the headers of these.
TORCH_COMPONENTS = ("cublas", "cusparse", "cusolver")


@dataclass(frozen=True)
class Binding:
    file_name: str
    source_size: int
    """A guess at a preprocessed source in bytes, from which time and memory are estimated."""
    standard: int = DEFAULT_STANDARD
    oldest_standard: int = 0
    include_dirs: dict[str, Path] = field(default_factory=dict)
    """By a name that is the same on every machine."""
    host_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    libraries: tuple[Path, ...] = ()
    torch: Torch | None = None


def binding_of(library: Library, torch: Torch | None) -> Binding:
    if library.binding == "c":
        # Not importable, so that `import` does not mistake it for an extension module.
        return Binding(f"{library.name}.cuda.so", source_size=1 << 19)

    file_name = library.name + sysconfig.get_config_var("EXT_SUFFIX")
    include_dirs = {"python": _python_headers()}
    flags = []
    if library.abi3:
        _check_limited_api(library)
        file_name = f"{library.name}.abi3.so"
        flags.append(f"-DPy_LIMITED_API=0x{library.abi3.major:02X}{library.abi3.minor:02X}0000")
    if library.binding == "python" or torch is None:
        if pybind11 := package_folder("pybind11"):
            include_dirs["pybind11"] = pybind11 / "include"
        return Binding(file_name, source_size=1 << 21, include_dirs=include_dirs, host_flags=tuple(flags))

    names = [
        "c10",
        "c10_cuda",
        "torch",
        "torch_cpu",
        "torch_cuda",
        *([] if library.abi3 else ["torch_python"]),
    ]
    flags += [f"-DTORCH_EXTENSION_NAME={library.name}", "-DTORCH_API_INCLUDE_EXTENSION_H", *torch.abi_flags]
    return Binding(
        file_name,
        source_size=1 << 23,
        standard=torch.cxx_standard,
        oldest_standard=torch.cxx_standard,
        include_dirs={**dict(zip(("torch", "torch-api"), torch.include_dirs, strict=True)), **include_dirs},
        host_flags=tuple(flags),
        nvcc_flags=tuple(torch.nvcc_flags),
        libraries=tuple(torch.root / f"lib/lib{name}.so" for name in names),
        torch=torch,
    )


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        version = sysconfig.get_python_version()
        raise CudaArchError(
            f"the header Python.h is missing from {folder}",
            f"run: apt install python{version}-dev (or: dnf install python{version}-devel)",
        )
    return folder.resolve()


def _check_limited_api(library: Library) -> None:
    for source in (source for part in library.parts for source in part.sources):
        text = (library.base / source).read_bytes()
        if found := re.search(rb'(?m)^\s*#\s*include\s*[<"](pybind11/[^>"]*|torch/extension\.h)', text):
            raise CudaArchError(
                f"{library.module} asks for abi3, but {source} includes {found[1].decode()}, "
                "and pybind11 needs Python's full API",
                "remove abi3, or bind with TORCH_LIBRARY or Python's C API",
            )
