"""The host C++ compiler."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import CudaArchError
from ..runtime import Version
from ..variables import setting, words_of
from .process import ask

FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
INSTALL_HINT = "install one (`apt install g++`, `dnf install gcc-c++`), or set CXX to it"
# These would only cache what the hook caches already, and nvcc cannot call through them.
_LAUNCHERS = ("ccache", "sccache")
_CCBIN = "-ccbin"
_PROGRAMS = {"gcc": "g++", "clang": "clang++"}


@dataclass(frozen=True)
class HostCompiler:
    path: Path
    flags: tuple[str, ...]
    """Those that came with it, as in CXX="g++ -pthread"."""
    banner: str
    family: str
    major: int
    include_dirs: tuple[Path, ...]
    """Its own, with those of CPATH and the like."""
    variable: str | None
    """The one with which the user chose it."""

    @property
    def is_gcc(self) -> bool:
        return self.family == "gcc"

    @property
    def nvcc_flags(self) -> list[str]:
        """Empty where nvcc has -ccbin from the user already, as it warns of a second."""
        return [] if (self.variable or "").endswith(_CCBIN) else [_CCBIN, str(self.path)]

    def older(self) -> Iterator[HostCompiler]:
        """The earlier releases that are installed beside it, unless the user chose it."""
        for major in () if self.variable else range(self.major - 1, 0, -1):
            if path := shutil.which(f"{_PROGRAMS[self.family]}-{major}"):
                yield _describe(Path(path).absolute())

    def too_new(self, cuda: Version, newest: int) -> CudaArchError:
        program = f"{_PROGRAMS[self.family]}-{newest}"
        package = program.replace("clang++", "clang")
        return CudaArchError(
            f"CUDA {cuda} does not support the host compiler {self}",
            f"it takes no {self.family} later than {newest}",
            f"install that (`apt install {package}`) and set {self.variable or 'CXX'}={program}",
        )

    def find(self, kind: str, name: str) -> Path | None:
        """Where the compiler finds a "prog" or a "file"."""
        found = ask([self.path, *self.flags, f"-print-{kind}-name={name}"]).text.strip()
        located = shutil.which(found) if kind == "prog" else found
        return Path(located) if located and Path(located).is_absolute() else None

    def __str__(self) -> str:
        return f"{self.banner} ({self.path})"


def cuda_host() -> HostCompiler:
    """The compiler for .cu files. As in nvcc, the last -ccbin wins, and over any variable."""
    for variable in reversed(FLAG_VARIABLES):
        if names := re.findall(r"(?m)^(?:-ccbin|--compiler-bindir)[=\n](.+)", "\n".join(words_of(variable))):
            return _named(f"{variable}={_CCBIN}", names[-1])
    return find_host("NVCC_CCBIN", "CUDAHOSTCXX", "CXX")


def find_host(*variables: str) -> HostCompiler:
    """The compiler that the first set variable names, or else the one on PATH."""
    for variable in variables:
        if value := setting(variable):
            words = [value] if Path(value).exists() else words_of(variable)
            is_launched = len(words) > 1 and Path(words[0]).name in _LAUNCHERS
            return _named(variable, *words[is_launched:])
    if path := next(filter(None, map(shutil.which, ("g++", "c++", "clang++"))), None):
        return _describe(Path(path).absolute())
    raise CudaArchError("no C++ compiler was found, and nvcc needs one", INSTALL_HINT)


def _named(variable: str, name: str, *flags: str) -> HostCompiler:
    if path := shutil.which(Path(name, "g++") if Path(name).is_dir() else name):
        return _describe(Path(path).absolute(), flags, variable)
    raise CudaArchError(f'the C++ compiler {variable}="{name}" does not exist', INSTALL_HINT)


def _describe(path: Path, flags: tuple[str, ...] = (), variable: str | None = None) -> HostCompiler:
    answer = ask([path, *flags, "-E", "-v", "-x", "c++", os.devnull])
    banner = re.search(r"(gcc|clang) version ([0-9]+)\S*", answer.text)
    search_list = re.search(r"search starts here:\n(.*)End of search list", answer.text, re.DOTALL)
    if not (answer.ok and banner and search_list):
        last_words = answer.text.strip().splitlines()[-3:]
        raise CudaArchError(f"{path} is not a working gcc or clang for C++", *last_words, INSTALL_HINT)
    folders = (Path(line[1:]) for line in search_list[1].splitlines() if line.startswith(" "))
    return HostCompiler(path, flags, banner[0], banner[1], int(banner[2]), tuple(folders), variable)
