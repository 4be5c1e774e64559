"""Names for the folders of a build that are the same on every machine."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path


class PathNames:
    """They keep the build machine's paths out of the binaries, and out of the cache's keys."""

    def __init__(self, folders: Iterable[tuple[str, Path | str]]) -> None:
        """A name may have several spellings of one folder."""
        self._names = {str(folder): name for name, folder in folders}
        self._folders = {name: folder for folder, name in self._names.items()}
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(f"(?:{'|'.join(map(re.escape, longest_first))})(?=[/=\"']|$)")

    def hide(self, text: str, form: str = "<{}>") -> str:
        return self._pattern.sub(lambda match: form.format(self._names[match[0]]), text)

    def restore(self, path: str) -> str:
        name, _, rest = path[1:].partition(">")
        return self._folders[name] + rest if path.startswith("<") and name in self._folders else path

    def prefix_map_flags(self) -> list[str]:
        # The last that fits wins.
        return [
            f"-ffile-prefix-map={folder}={self._names[folder]}" for folder in sorted(self._names, key=len)
        ]
