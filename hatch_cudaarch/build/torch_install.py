"""The torch of the build environment, read from its files: importing it takes seconds."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import CudaArchError
from ..runtime import Version
from .process import ask

_PYBIND_FLAGS = "_get_pybind11_abi_build_flags"


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str
    cuda: Version | None

    @property
    def release(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def include_dirs(self) -> list[Path]:
        return [self.root / "include", self.root / "include/torch/csrc/api/include"]

    @property
    def cxx_standard(self) -> int:
        return int(self._setting(r"-std=c\+\+([0-9]+)", "utils/cpp_extension.py"))

    @property
    def nvcc_flags(self) -> list[str]:
        flags = self._setting(r"(?ms)^COMMON_NVCC_FLAGS = (\[.*?\])", "utils/cpp_extension.py")
        return list(ast.literal_eval(flags))

    @cached_property
    def abi_flags(self) -> list[str]:
        """Recent releases have one ABI, the compiler's default, and so no flags."""
        flags = re.findall(
            r"-D_GLIBCXX_USE_CXX11_ABI=[01]", self._text("share/cmake/Torch/TorchConfig.cmake")
        )
        if "-DPYBIND11_" in self._text("utils/cpp_extension.py"):
            script = f"from torch.utils.cpp_extension import {_PYBIND_FLAGS} as flags; print(*flags())"
            answer = ask([sys.executable, "-c", script])
            if not answer.ok:
                raise CudaArchError(f"torch {self.version} cannot be imported", answer.text)
            flags += re.findall(r"-DPYBIND11\S+", answer.text.replace("\\", ""))
        return flags

    def _text(self, file: str) -> str:
        return (self.root / file).read_text(encoding="utf-8")

    def _setting(self, pattern: str, file: str) -> str:
        if match := re.search(pattern, self._text(file)):
            return match[1]
        raise CudaArchError(
            f"cannot read the settings of torch {self.version} from {file}", "update hatch-cudaarch"
        )


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent.resolve() if spec and spec.origin else None


def find_torch() -> Torch | None:
    if not (root := package_folder("torch")):
        return None
    text = (root / "version.py").read_text(encoding="utf-8")
    values = dict(re.findall(r"""(?m)^(\w+)(?::.*?)? = ['"](.*)['"]""", text))
    return Torch(root, values["__version__"], Version.parse(values["cuda"]) if "cuda" in values else None)


def require_torch(module: str) -> Torch:
    torch = find_torch()
    if torch is None:
        raise CudaArchError(
            f'{module} has binding = "torch", and the build environment has no torch',
            'add "torch" to `requires` in [build-system], or install it and build with --no-build-isolation',
        )
    if torch.cuda is None:
        raise CudaArchError(
            f"{module} needs CUDA, and torch {torch.version} in the build environment is CPU-only",
            "install a CUDA build of torch there, or for a docs build set HATCH_CUDAARCH_SKIP=1",
        )
    return torch
