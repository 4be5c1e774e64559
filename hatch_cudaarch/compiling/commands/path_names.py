"""Give the folders of a build names that are the same on every machine.

The names replace real paths in built files, so that wheels are reproducible, and in cache keys, so that
a build in another folder finds the same entries.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

NamedFolders = Sequence[tuple[str, Path | str]]


class PathNames:
    def __init__(self, own: NamedFolders, installed: NamedFolders) -> None:
        """`own` are the user's folders, and `installed` those of the toolkit, Python and torch.

        A name may be listed several times, for different spellings of one folder.
        """
        self._names = {str(folder): name for name, folder in (*own, *installed)}
        self._folders = {name: folder for folder, name in self._names.items()}
        self._installed = ("/usr/", *(f"<{name}>" for name, _ in installed))
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(f"(?:{'|'.join(map(re.escape, longest_first))})(?=[/=\"']|$)")

    def hide(self, text: str, form: str = "<{}>") -> str:
        """Replace each folder in `text` with its name, which gives for example "<cuda>/include"."""
        return self._pattern.sub(lambda match: form.format(self._names[match[0]]), text)

    def restore(self, hidden_path: str) -> str:
        name, _, rest = hidden_path[1:].partition(">")
        is_hidden = hidden_path.startswith("<") and name in self._folders
        return self._folders[name] + rest if is_hidden else hidden_path

    def is_installed(self, hidden_path: str) -> bool:
        """Tell whether a file came with the system or a package, and so is not the user's own."""
        return hidden_path.startswith(self._installed)

    def prefix_map_flags(self) -> list[str]:
        # The compiler uses the last mapping that matches, so the longest folders go last.
        return [
            f"-ffile-prefix-map={folder}={self._names[folder]}" for folder in sorted(self._names, key=len)
        ]
