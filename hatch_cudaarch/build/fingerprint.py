"""Digests of all that an object depends on, the same in any folder and any environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from pathlib import Path

from .. import shipped
from ..variables import words_of
from .digests import digest, file_digest
from .host import FLAG_VARIABLES, HostCompiler
from .process import ask
from .source_files import SourceFile, SourceFiles, path_of
from .toolkit import Toolkit
from .units import Context, Unit

_VARIABLES = re.compile(
    r"NVCC_\w*|(CUDAFE|PTXAS|NVVM)_\w*|(SYSTEM_)?INCLUDES|CPATH|C(PLUS)?_INCLUDE_PATH"
    r"|GCC_EXEC_PREFIX|COMPILER_PATH|SOURCE_DATE_EPOCH"
)
_FOLDER_OPTION = re.compile(
    r"(?:^|[\n,=])(?:-I|-isystem|-iquote|-idirafter|--(?:system-include|include-path))[\n=,]?(.+)"
)
_INSTALLED = ("<torch", "<cuda", "<python", "<nvidia", "/usr/")
_PLACEHOLDER = Path("/<work>")


def tools_digest(toolkit: Toolkit, hosts: Iterable[HostCompiler]) -> str:
    """By content, since each isolated build installs the same toolkit in a new place, at a new time."""
    files = [
        *toolkit.programs.values(),
        *sorted(Path(toolkit.variables.get("NVVMIR_LIBRARY_DIR", "")).glob("*.bc")),
    ]
    files += [toolkit.nvcc, *Path(toolkit.variables["_HERE_"]).glob("nvcc.profile")]
    # This plugin's own way of compiling is an input too.
    files += sorted((shipped.PACKAGE / "build").glob("*.py"))
    banners = []
    for host in dict.fromkeys(hosts):
        files += filter(None, [host.path, *(host.find("prog", name) for name in ("cc1plus", "as"))])
        banners.append(host.banner)
    distinct = dict.fromkeys(path.resolve() for path in files)
    with ThreadPoolExecutor() as threads:
        return digest(*banners, *threads.map(file_digest, distinct))


class Fingerprints:
    """For the sources of one library."""

    def __init__(self, context: Context, tools: str, files: SourceFiles) -> None:
        self._context, self._tools, self._files = context, tools, files
        self._base = str(context.library.base.resolve())
        library = context.library
        variables = ("CFLAGS", "CXXFLAGS", *FLAG_VARIABLES)
        self._flags = [
            *library.nvcc_flags,
            *library.cxx_flags,
            *(word for name in variables for word in words_of(name)),
        ]
        self._flag_files = list(self._files_named_by(self._flags, set()))
        self._search_dirs = self._find_search_dirs()

    def command(self, unit: Unit) -> str:
        """All but the contents of the source and its headers."""
        words = [*unit.command(_PLACEHOLDER)[1:], *unit.host_flags(_PLACEHOLDER), *self._search_dirs]
        variables = sorted(
            f"{name}={value}" for name, value in os.environ.items() if _VARIABLES.fullmatch(name)
        )
        # Device debug information holds full paths that cannot be mapped.
        if not {"-G", "--device-debug"} & set(self._flags):
            words = list(map(self._context.names.hide, words))
        processor = _native_options(unit.host.path) if any("=native" in flag for flag in self._flags) else ""
        flag_files = (file_digest(path) for path in self._flag_files)
        return digest(self._tools, unit.header, processor, *words, *variables, *flag_files)

    def contents(self, files: Sequence[str], unchanged_since: int | None = None) -> str | None:
        """The files' texts, and where each header that they name exists: a new one may hide the old.

        None where a file is gone, cannot be tracked, or changed after a time in nanoseconds.
        """
        base = os.fsencode(self._base)
        paths = [path_of(os.fsencode(self._context.names.restore(file)), base) for file in files]
        try:
            sources = {
                path: self._files.read(path, is_own=not file.startswith(_INSTALLED))
                for file, path in zip(files, paths, strict=True)
            }
            places = self._places(sources)
            if unchanged_since and _has_changed(sources, places, unchanged_since):
                return None
        except OSError:
            return None
        if not all(source.is_trackable for source in sources.values()):
            return None
        texts = "".join(sources[path].digest for path in paths)
        return digest("\0".join(files), texts, *map(b"\0".join, places.values()))

    def _places(self, sources: Mapping[bytes, SourceFile]) -> dict[bytes, list[bytes]]:
        """For each folder of the search path, which of the headers that the sources name are in it."""
        names = set(chain.from_iterable(source.names for source in sources.values()))
        folders = list(map(os.fsencode, self._search_dirs))
        # A macro may have named a file, so each is also looked for under every name that leads to it.
        for start in (folder + b"/" for folder in folders):
            names.update(path.removeprefix(start) for path in sources if path.startswith(start))
        return {folder: self._files.present(folder, names) for folder in folders}

    def _find_search_dirs(self) -> list[str]:
        context = self._context
        options = [*self._flags, *(word for path in self._flag_files for word in _words_in(path))]
        from_flags = (
            piece for value in _FOLDER_OPTION.findall("\n".join(options)) for piece in value.split(",")
        )
        folders: list[str | Path] = [
            # -include looks in the working folder first.
            ".",
            *context.own_dirs,
            *from_flags,
            *context.toolkit.include_dirs,
            *context.system_dirs.values(),
            *context.toolkit.host.include_dirs,
            *context.host.include_dirs,
        ]
        return list(dict.fromkeys(str(Path(self._base, folder)) for folder in folders))

    def _files_named_by(self, flags: Iterable[str], seen: set[Path]) -> Iterator[Path]:
        """Such as options files, response files and plugins."""
        for piece in (piece for flag in flags for piece in re.split(r"[=,@]", flag)):
            path = Path(self._base, piece)
            if path not in seen and os.path.isfile(path):  # noqa: PTH113
                seen.add(path)
                yield path
                yield from self._files_named_by(_words_in(path), seen)


def _words_in(path: Path) -> list[str]:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return [] if b"\0" in start else os.fsdecode(start).split()


def _has_changed(
    sources: Mapping[bytes, SourceFile], places: Mapping[bytes, list[bytes]], since: int
) -> bool:
    """Whether a file was saved, or a header appeared, while the compiler may have been looking."""
    others = {path for source in sources.values() for path in source.beside}
    others.update(path_of(name, folder) for folder, names in places.items() for name in names)
    is_as_read = all(_changed_at(path) == source.changed_at < since for path, source in sources.items())
    return not is_as_read or any(_changed_at(path) >= since for path in others)


def _changed_at(path: bytes) -> int:
    return os.stat(path).st_ctime_ns  # noqa: PTH116


@cache
def _native_options(compiler: Path) -> str:
    return ask([compiler, "-E", "-dM", "-x", "c++", "-march=native", os.devnull]).text
