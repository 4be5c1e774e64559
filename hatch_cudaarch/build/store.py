"""A folder of checksummed files. No failure here may fail a build, or feed it a damaged file."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

from ..errors import CudaArchError
from ..variables import setting

FOLDER_VARIABLE = "HATCH_CUDAARCH_CACHE"
SIZE_VARIABLE = "HATCH_CUDAARCH_CACHE_SIZE"
DEFAULT_SIZE = "5G"
_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


class Store:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self.write_error: OSError | None = None
        self._has_grown = False

    def get(self, key: str) -> bytes | None:
        path = self.folder / key
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, content = stored[:32], stored[32:]
        if checksum != _checksum(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def put(self, key: str, content: bytes) -> None:
        """Written aside and renamed, so that other builds see all of it or none."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor, aside = tempfile.mkstemp(dir=self.folder)
            self._has_grown = True
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_checksum(key, content) + content)
                Path(aside).replace(self.folder / key)
            finally:
                Path(aside).unlink(missing_ok=True)
        except OSError as error:
            self.write_error = error

    def trim(self) -> None:
        """Remove the files used longest ago, among them any that a killed build left."""
        if not self._has_grown:
            return
        entries = []
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.limit:
                with contextlib.suppress(OSError):
                    path.unlink()


def open_store() -> Store | None:
    choice = setting(FOLDER_VARIABLE)
    if choice.lower() in ("off", "0", "false", "no"):
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hatch-cudaarch")
    size = setting(SIZE_VARIABLE) or DEFAULT_SIZE
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt])(?:i?b)?", size.lower())):
        raise CudaArchError(
            f'cannot read {SIZE_VARIABLE}="{size}"', 'give a size with its unit, such as "500M" or "20G"'
        )
    # A folder of our own inside the user's, since trimming deletes what it finds.
    folder = Path(os.path.expanduser(choice or default), "cudaarch-objects").absolute()  # noqa: PTH111
    return Store(folder, int(float(match[1]) * _UNITS[match[2]]))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
