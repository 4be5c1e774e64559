"""Digest everything that an object depends on, in a way that does not depend on where the files are."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from pathlib import Path

from ... import shipped
from ...settings.environment import C_FLAGS, CXX_FLAGS
from ...toolchain.host import HostCompiler
from ...toolchain.toolkit import Toolkit
from ..commands.library_build import LibraryBuild
from ..commands.unit import Unit
from .digests import digest, file_digest
from .source_files import SourceFile, SourceFiles, path_of

_FOLDER_OPTION = re.compile(
    r"(?:^|[\n,=])(?:-I|-isystem|-iquote|-idirafter|--(?:system-include|include-path))[\n=,]?(.+)"
)
_ANY_WORK_FOLDER = Path("/<work>")


def tools_digest(toolkit: Toolkit, cxx: HostCompiler) -> str:
    """Digest the compilers and this plugin, whose code decides how they are run.

    Their contents are hashed, because each isolated build installs the same tools at a new place and time.
    """
    libdevice = sorted(Path(toolkit.profile.get("NVVMIR_LIBRARY_DIR", "")).glob("*.bc"))
    files = [*shipped.plugin_sources(), *toolkit.programs.values(), *libdevice, toolkit.nvcc]
    files += Path(toolkit.bin_dir).glob("nvcc.profile")
    hosts = dict.fromkeys([toolkit.host, cxx])
    for host in hosts:
        files += filter(None, [host.path, *map(host.find_program, ("cc1plus", "as"))])
    distinct = dict.fromkeys(path.resolve() for path in files)
    with ThreadPoolExecutor() as threads:
        return digest(*(host.banner for host in hosts), *threads.map(file_digest, distinct))


class Fingerprints:
    """Makes the two digests for each source of one library."""

    def __init__(self, build: LibraryBuild, tools: str, files: SourceFiles) -> None:
        self._build, self._tools, self._files = build, tools, files
        self._base = str(build.library.base.resolve())
        environment = build.environment
        self._flags = [
            *build.library.nvcc_flags,
            *build.library.cxx_flags,
            *environment.words(C_FLAGS),
            *environment.words(CXX_FLAGS),
            *chain.from_iterable(environment.nvcc_flags.values()),
        ]
        self._variables = sorted(f"{name}={value}" for name, value in environment.read_by_compilers.items())
        self._flag_files = list(self._files_named_by(self._flags, set()))
        self._search_dirs = self._find_search_dirs()

    def command(self, unit: Unit) -> str:
        """Digest every input except the contents of the source and of the headers that it includes."""
        _, *arguments = unit.command(_ANY_WORK_FOLDER)
        words = [*arguments, *unit.host_flags(_ANY_WORK_FOLDER), *self._search_dirs]
        # Device debug information holds full paths that cannot be remapped, so with -G the folders matter.
        if not {"-G", "--device-debug"} & set(self._flags):
            words = list(map(self._build.names.hide, words))
        cpu = _native_cpu_macros(unit.host) if any("=native" in flag for flag in self._flags) else ""
        flag_files = (file_digest(path) for path in self._flag_files)
        return digest(
            self._tools, *unit.generated_headers.values(), cpu, *words, *self._variables, *flag_files
        )

    def contents(self, files: Sequence[str], unchanged_since: int | None = None) -> str | None:
        """Digest the files, and where on the search path each header that they name exists.

        The second part notices a new header that hides an old one. The result is None if a file is gone,
        cannot be tracked, or changed after `unchanged_since`, which is in nanoseconds.
        """
        base = os.fsencode(self._base)
        paths = [path_of(os.fsencode(self._build.names.restore(file)), base) for file in files]
        try:
            sources = {
                path: self._files.read(path, is_own=not self._build.names.is_installed(file))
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
        """For each folder on the search path, list the headers in it that the sources name."""
        names = set(chain.from_iterable(source.header_names for source in sources.values()))
        folders = list(map(os.fsencode, self._search_dirs))
        # An #include may use a macro, so each file is also looked for under every name that leads to it.
        for start in (folder + b"/" for folder in folders):
            names.update(path.removeprefix(start) for path in sources if path.startswith(start))
        return {folder: self._files.present(folder, names) for folder in folders}

    def _find_search_dirs(self) -> list[str]:
        build = self._build
        options = [*self._flags, *(word for path in self._flag_files for word in _words_in(path))]
        from_flags = (
            piece for value in _FOLDER_OPTION.findall("\n".join(options)) for piece in value.split(",")
        )
        folders: list[str | Path] = [
            # -include looks in the working folder first.
            ".",
            *build.own_dirs,
            *from_flags,
            *build.toolkit.include_dirs,
            *build.system_dirs.values(),
            *build.toolkit.host.include_dirs,
            *build.host.include_dirs,
        ]
        return list(dict.fromkeys(str(Path(self._base, folder)) for folder in folders))

    def _files_named_by(self, flags: Iterable[str], seen: set[Path]) -> Iterator[Path]:
        """Yield the files that flags name, such as options files, response files and compiler plugins."""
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
    """Tell whether a file was edited, or a header appeared, while the compiler may have been reading."""
    others = {path for source in sources.values() for path in source.neighbours}
    others.update(path_of(name, folder) for folder, names in places.items() for name in names)
    is_as_read = all(_changed_at(path) == source.changed_at < since for path, source in sources.items())
    return not is_as_read or any(_changed_at(path) >= since for path in others)


def _changed_at(path: bytes) -> int:
    return os.stat(path).st_ctime_ns  # noqa: PTH116


@cache
def _native_cpu_macros(host: HostCompiler) -> str:
    """-march=native means something else on each CPU, and these macros show what."""
    return host.ask("-E", "-dM", "-x", "c++", "-march=native", os.devnull).text
