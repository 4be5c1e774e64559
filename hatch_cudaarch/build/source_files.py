"""What a build has seen of its sources and headers. Its libraries share thousands, so each is read once."""

# With this many files, pathlib would cost more than reading them.
# ruff: noqa: PTH120, PTH123, PTH208

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from .digests import digest

_LOOKUP = re.compile(rb"""(?:include|INCLUDE)(?:_next)?[ \t(]*(?:<([^>\n"\0]+)>|"([^"\n\0]+)"|\b([A-Z_]+))""")
# The compiler reads the clock, or a file that it does not report.
_UNTRACKABLE = re.compile(rb"__DATE__|__TIME(?:STAMP)?__|\.incbin")


def path_of(name: bytes, folder: bytes) -> bytes:
    return name if name.startswith(b"/") else folder + b"/" + name


class SourceFile(NamedTuple):
    digest: str
    """Of its text, and of which of the headers that it may include lie beside it."""
    changed_at: int
    names: list[bytes]
    """The headers that it includes or tests for."""
    beside: list[bytes]
    """The paths of those that lie beside it."""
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
        """Which of `names` are in a folder."""
        asked, found = self._asked[folder], self._found[folder]
        found.update(name for name in names - asked if os.access(path_of(name, folder), os.F_OK))
        asked |= names
        return sorted(names & found)

    def _read(self, path: bytes, is_own: bool) -> SourceFile:
        with open(path, "rb", buffering=0) as file:
            changed_at, text = os.fstat(file.fileno()).st_ctime_ns, file.read()
        folder = os.path.dirname(path)
        lookups = _LOOKUP.findall(text)
        near = {quoted for _, quoted, _ in lookups if quoted}
        if is_own and any(macro and re.search(rb"#\s*include\s+" + macro, text) for *_, macro in lookups):
            near.update(os.listdir(folder))
        beside = self.present(folder, near)
        return SourceFile(
            digest(text, *beside),
            changed_at,
            [angled or quoted for angled, quoted, macro in lookups if not macro],
            [path_of(name, folder) for name in beside],
            not (is_own and _UNTRACKABLE.search(text)),
        )
