"""The host C++ compiler."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import CudaArchError
from .process import ask

INSTALL_HINT = "install one (`apt install g++`, `dnf install gcc-c++`), or set CXX to it"
# These would only cache what the hook caches already, and nvcc cannot call through them.
_LAUNCHERS = ("ccache", "sccache")


@dataclass(frozen=True)
class HostCompiler:
    path: Path
    flags: tuple[str, ...]
    """Those that came with it, as in CXX="g++ -pthread"."""
    banner: str
    include_dirs: tuple[Path, ...]
    """Its own, with those of CPATH and the like."""

    @property
    def is_gcc(self) -> bool:
        return self.banner.startswith("gcc")

    def find(self, kind: str, name: str) -> Path | None:
        """Where the compiler finds a "prog" or a "file"."""
        found = ask([self.path, *self.flags, f"-print-{kind}-name={name}"]).text.strip()
        located = shutil.which(found) if kind == "prog" else found
        return Path(located) if located and Path(located).is_absolute() else None

    def __str__(self) -> str:
        return f"{self.banner} ({self.path})"


def words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CudaArchError(f"cannot read {variable}={os.environ[variable]!r}: {error}") from None


def find_host(*variables: str) -> HostCompiler:
    """The compiler that the first set variable names, or else the one on PATH."""
    for variable in variables:
        if not (value := os.environ.get(variable, "").strip()):
            continue
        words = [value] if Path(value).exists() else words_of(variable)
        name, *flags = words[1:] if len(words) > 1 and Path(words[0]).name in _LAUNCHERS else words
        if path := shutil.which(Path(name, "g++") if Path(name).is_dir() else name):
            return _describe(Path(path).absolute(), tuple(flags))
        raise CudaArchError(f'the C++ compiler {variable}="{value}" does not exist', INSTALL_HINT)
    if path := next(filter(None, map(shutil.which, ("g++", "c++", "clang++"))), None):
        return _describe(Path(path).absolute(), ())
    raise CudaArchError("no C++ compiler was found, and nvcc needs one", INSTALL_HINT)


def _describe(path: Path, flags: tuple[str, ...]) -> HostCompiler:
    answer = ask([path, *flags, "-E", "-v", "-x", "c++", os.devnull])
    banner = re.search(r"(gcc|clang) version \S+", answer.text)
    search_list = re.search(r"search starts here:\n(.*)End of search list", answer.text, re.DOTALL)
    if not (answer.ok and banner and search_list):
        last_words = answer.text.strip().splitlines()[-3:]
        raise CudaArchError(f"{path} is not a working gcc or clang for C++", *last_words, INSTALL_HINT)
    folders = (Path(line[1:]) for line in search_list[1].splitlines() if line.startswith(" "))
    return HostCompiler(path, flags, banner[0], tuple(folders))
