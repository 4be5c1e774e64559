"""Read each source and header once for a whole build, since its libraries may share thousands."""

# Paths are bytes here, because making this many pathlib objects would cost more than reading the files.
# ruff: noqa: PTH120, PTH123, PTH208

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from .digests import digest

_LOOKUP = re.compile(rb"""(?:include|INCLUDE)(?:_next)?[ \t(]*(?:<([^>\n"\0]+)>|"([^"\n\0]+)"|\b([A-Z_]+))""")
# With these, the compiler reads the clock or a file that it does not report as a dependency.
_UNTRACKABLE = re.compile(rb"__DATE__|__TIME(?:STAMP)?__|\.incbin")


def path_of(name: bytes, folder: bytes) -> bytes:
    return name if name.startswith(b"/") else folder + b"/" + name


class SourceFile(NamedTuple):
    digest: str
    """This covers the text and `neighbours`, because a quoted #include looks beside the file first."""
    changed_at: int
    header_names: list[bytes]
    """The headers that it includes, or tests for with __has_include."""
    neighbours: list[bytes]
    """The paths of the headers in its own folder that it may include."""
    is_trackable: bool


class SourceFiles:
    def __init__(self) -> None:
        self._files: dict[tuple[bytes, bool], SourceFile] = {}
        self._asked: dict[bytes, set[bytes]] = defaultdict(set)
        self._found: dict[bytes, set[bytes]] = defaultdict(set)

    def read(self, path: bytes, is_own: bool) -> SourceFile:
        """`is_own` is false for the headers of torch, the toolkit and the system."""
        if (path, is_own) not in self._files:
            self._files[path, is_own] = self._read(path, is_own)
        return self._files[path, is_own]

    def present(self, folder: bytes, names: Set[bytes]) -> list[bytes]:
        """Return those of `names` that exist in a folder."""
        asked, found = self._asked[folder], self._found[folder]
        found.update(name for name in names - asked if os.access(path_of(name, folder), os.F_OK))
        asked |= names
        return sorted(names & found)

    def _read(self, path: bytes, is_own: bool) -> SourceFile:
        with open(path, "rb", buffering=0) as file:
            changed_at, text = os.fstat(file.fileno()).st_ctime_ns, file.read()
        folder = os.path.dirname(path)
        lookups = _LOOKUP.findall(text)
        nearby = {quoted for _, quoted, _ in lookups if quoted}
        if is_own and any(macro and re.search(rb"#\s*include\s+" + macro, text) for *_, macro in lookups):
            # A macro names the header, so any file in this folder might be it.
            nearby.update(os.listdir(folder))
        present = self.present(folder, nearby)
        return SourceFile(
            digest(text, *present),
            changed_at,
            [angled or quoted for angled, quoted, macro in lookups if not macro],
            [path_of(name, folder) for name in present],
            not (is_own and _UNTRACKABLE.search(text)),
        )
