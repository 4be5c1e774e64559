"""Reuse objects whose inputs have not changed.

A command's digest leads to the files that it read last time. Their digest, with the command's, leads
to the object. So a hit needs no compiler, not even the preprocessor.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable

from .digests import digest
from .fingerprint import Fingerprints
from .source_files import SourceFiles
from .store import Store
from .units import Context, Unit


class ObjectCache:
    def __init__(self, store: Store, context: Context, tools: str, files: SourceFiles) -> None:
        self._store = store
        self._names = context.names
        self._fingerprints = Fingerprints(context, tools, files)
        self._opened_at = time.time_ns()
        self._commands: dict[Unit, str] = {}

    def get(self, unit: Unit) -> bytes | None:
        command = self._commands[unit] = self._fingerprints.command(unit)
        listing = self._store.get(command)
        contents = listing and self._fingerprints.contents(json.loads(listing))
        return self._store.get(digest(command, contents)) if contents else None

    def put(self, unit: Unit, included: Iterable[str], content: bytes) -> None:
        command, files = self._commands[unit], sorted({self._names.hide(file) for file in included})
        # A file saved while the build ran may not be the one that the compiler read.
        contents = self._fingerprints.contents(files, unchanged_since=self._opened_at)
        if files and contents and command == self._fingerprints.command(unit):
            self._store.put(digest(command, contents), content)
            self._store.put(command, json.dumps(files).encode())
