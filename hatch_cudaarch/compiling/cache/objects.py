"""Look up and save the object of each translation unit.

A lookup has two steps, so that a hit needs no compiler and not even the preprocessor. The digest of the
command leads to the list of files that it read last time. The digest of those files, together with the
command's, leads to the object.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ...settings.environment import Environment
from ..commands.library_build import LibraryBuild
from ..commands.unit import Unit
from .digests import digest
from .fingerprint import Fingerprints, tools_digest
from .source_files import SourceFiles
from .store import Store, open_store


class ObjectCache:
    """If the cache is turned off, every lookup misses and nothing is saved."""

    def __init__(self, builds: Sequence[LibraryBuild], environment: Environment) -> None:
        self._store = open_store(environment)
        self._fingerprints: dict[LibraryBuild, Fingerprints] = {}
        if self._store and builds:
            # All libraries of a build have the same toolkit and compilers.
            tools, files = tools_digest(builds[0].toolkit, builds[0].host), SourceFiles()
            self._fingerprints = {build: Fingerprints(build, tools, files) for build in builds}
        self._opened_at = time.time_ns()
        self._command_digests: dict[Unit, str] = {}
        # Saving reads every header, so it runs in a thread and the link does not wait for it.
        self._saver = ThreadPoolExecutor(1)
        self._saves: list[Future[None]] = []

    def restore(self, unit: Unit, path: Path) -> bool:
        """Write the unit's cached object to `path`, and tell whether there was one."""
        if not self._store:
            return False
        fingerprints = self._fingerprints[unit.build]
        command = self._command_digests[unit] = fingerprints.command(unit)
        listing = self._store.get(command)
        contents = listing and fingerprints.contents(json.loads(listing))
        if content := contents and self._store.get(digest(command, contents)):
            path.write_bytes(content)
        return bool(content)

    def save(self, unit: Unit, included: Iterable[str], path: Path) -> None:
        if self._store:
            self._saves.append(self._saver.submit(self._save, self._store, unit, included, path))

    def close(self) -> str | None:
        """Finish saving, and keep to the size limit. Return a message if the cache could not be written."""
        for save in self._saves:
            save.result()
        self._saver.shutdown()
        if not self._store:
            return None
        self._store.trim()
        error = self._store.write_error
        return f"the cache at {self._store.folder} was not updated: {error.strerror}" if error else None

    def _save(self, store: Store, unit: Unit, included: Iterable[str], path: Path) -> None:
        fingerprints, command = self._fingerprints[unit.build], self._command_digests[unit]
        files = sorted({unit.build.names.hide(file) for file in included})
        # A file that was edited during the build may not be the version that the compiler read.
        contents = fingerprints.contents(files, unchanged_since=self._opened_at)
        if files and contents and command == fingerprints.command(unit):
            store.put(digest(command, contents), path.read_bytes())
            store.put(command, json.dumps(files).encode())
