"""Manage built files in the source tree. An editable install must put them there for `import` to find."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePosixPath

from ..errors import CudaArchError

RECORD_NAME = ".cudaarch-editable.json"


class SourceTree:
    def __init__(self, root: Path, packages: Mapping[str, Path] | None = None) -> None:
        self._root = root
        self._packages = packages or {}

    def placed(self) -> list[str]:
        """Return what the last editable install wrote, relative to the root. No archive may ship these."""
        record = self._root / RECORD_NAME
        if not record.exists():
            return []
        try:
            names = [os.path.normpath(name) for name in json.loads(record.read_bytes())]
        except (ValueError, TypeError):
            raise CudaArchError(
                f"{record} is damaged", "delete it, and the built files in the package"
            ) from None
        return [*(name for name in names if not name.startswith(("/", ".."))), RECORD_NAME]

    def clear(self) -> None:
        for name in self.placed():
            (self._root / name).unlink(missing_ok=True)

    def check_room_for(self, bundled_packages: Iterable[str]) -> None:
        """Raise if a bundled package would replace one of the project's own files."""
        placed = {self._root / name for name in self.placed()}
        for package in bundled_packages:
            if folder := self._source_of(package.replace(".", "/")):
                files = [folder.with_suffix(".py"), *folder.glob("*.py")]
                if own := [path for path in files if path.exists() and path not in placed]:
                    raise CudaArchError(
                        f"the bundled kernels go to {package}, where the project has its own {own[0]}",
                        "move or delete it, or set `bundled = []`",
                    )

    def leftover_binaries(self, files: Iterable[str]) -> Iterator[str]:
        """Yield older builds of the same modules in the tree, which Python might import instead."""
        for name in map(PurePosixPath, files):
            if name.suffix == ".so" and (source := self._source_of(str(name))):
                others = source.parent.glob(f"{name.name.partition('.')[0]}.*so")
                yield from (str(name.with_name(other.name)) for other in others if other.name != name.name)

    def place(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """Copy the files that belong to a package into the tree, and return the others."""
        destinations = {name: source for name in files if (source := self._source_of(name))}
        placed = {self._root / name for name in self.placed()}
        for leftover in filter(None, map(self._source_of, self.leftover_binaries(files))):
            if leftover not in placed and leftover.name[leftover.name.index(".") :] in EXTENSION_SUFFIXES:
                raise CudaArchError(
                    f"{leftover} is from another build, and could hide the new one", "delete it"
                )
        self.clear()
        names = [os.path.relpath(path, self._root) for path in destinations.values()]
        (self._root / RECORD_NAME).write_text(json.dumps(names, indent=1), encoding="utf-8")
        for name, destination in destinations.items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            # A running program may have the old file mapped, so it is unlinked and not overwritten.
            destination.unlink(missing_ok=True)
            shutil.copy(files[name], destination)
        return {name: path for name, path in files.items() if name not in destinations}

    def _source_of(self, name: str) -> Path | None:
        """Turn a path in the wheel into one in the source tree, if it is inside a package."""
        path = PurePosixPath(name)
        for parent in path.parents:
            if folder := self._packages.get(".".join(parent.parts)):
                return folder / path.relative_to(parent)
        return None
