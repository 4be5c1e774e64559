"""Digests of all that an object depends on, the same in any folder and any environment."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .. import shipped
from ..variables import words_of
from .host import HostCompiler
from .process import ask
from .toolkit import FLAG_VARIABLES, Toolkit
from .units import Context, Unit

_VARIABLES = re.compile(
    r"NVCC_\w*|(CUDAFE|PTXAS|NVVM)_\w*|(SYSTEM_)?INCLUDES|CPATH|C(PLUS)?_INCLUDE_PATH"
    r"|GCC_EXEC_PREFIX|COMPILER_PATH|SOURCE_DATE_EPOCH"
)
_FOLDER_OPTION = re.compile(
    r"(?:^|[\n,=])(?:-I|-isystem|-iquote|-idirafter|--(?:system-include|include-path))[\n=,]?(.+)"
)
_LOOKUP = re.compile(rb"""(?:include|INCLUDE)(?:_next)?[ \t(]*(?:<([^>\n"]+)>|"([^"\n]+)"|\b([A-Z_]+))""")
# The compiler reads the clock, or a file that it does not report.
_UNTRACKABLE = re.compile(rb"__DATE__|__TIME(?:STAMP)?__|\.incbin")
_PLACEHOLDER = Path("/<work>")


def digest(*pieces: str | bytes) -> str:
    encoded = (os.fsencode(piece) for piece in pieces)
    return hashlib.sha256(b"".join(b"%d:%s" % (len(piece), piece) for piece in encoded)).hexdigest()


def file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()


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
    with ThreadPoolExecutor() as threads:
        return digest(*banners, *threads.map(file_digest, files))


class _Scan(NamedTuple):
    digest: str
    changed_at: int
    is_trackable: bool


class Fingerprints:
    """For the sources of one library."""

    def __init__(self, context: Context, tools: str) -> None:
        self._context, self._tools = context, tools
        self._base = str(context.library.base.resolve())
        self._scans: dict[str, _Scan] = {}
        self._places: dict[str, str] = {}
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

    def contents(self, files: Iterable[str], unchanged_since: int | None = None) -> str | None:
        """None where a file is gone, cannot be tracked, or changed after a time in nanoseconds."""
        digests = []
        try:
            for file in files:
                path = os.path.join(self._base, self._context.names.restore(file))  # noqa: PTH118
                scan = self._scans.get(file) or self._scans.setdefault(file, self._scan(file, path))
                if not scan.is_trackable:
                    return None
                if unchanged_since and not scan.changed_at == os.stat(path).st_ctime_ns < unchanged_since:  # noqa: PTH116
                    return None
                digests.append(scan.digest)
        except OSError:
            return None
        return digest(*digests)

    def _scan(self, file: str, path: str) -> _Scan:
        """A file's text, and where each header that it names exists: a new one may hide the old."""
        source = Path(path)
        changed_at, text = source.stat().st_ctime_ns, source.read_bytes()
        folder = str(source.parent)
        own_names = (path[len(each) + 1 :] for each in self._search_dirs if path.startswith(f"{each}/"))
        places = [self._places_of(name) for name in sorted(own_names)]
        is_own = not file.startswith(("<torch", "<cuda", "<python", "<nvidia", "/usr/"))
        for angled, quoted, computed in _LOOKUP.findall(text):
            if angled or quoted:
                name = os.fsdecode(angled or quoted)
                places.append(self._places_of(name) + str(int(bool(quoted) and _exists(f"{folder}/{name}"))))
            elif is_own and re.search(rb"#\s*include\s+" + computed, text):
                places += sorted(entry.name for entry in source.parent.iterdir())
        return _Scan(
            digest(file, text, " ".join(places)), changed_at, not (is_own and _UNTRACKABLE.search(text))
        )

    def _places_of(self, name: str) -> str:
        if name not in self._places:
            self._places[name] = "".join(
                str(int(_exists(f"{folder}/{name}"))) for folder in self._search_dirs
            )
        return self._places[name]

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


def _exists(path: str) -> bool:
    return "\0" not in path and os.access(path, os.F_OK)


@cache
def _native_options(compiler: Path) -> str:
    return ask([compiler, "-E", "-dM", "-x", "c++", "-march=native", os.devnull]).text
