"""Format a command's answer for a terminal or a pipe."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..arches.model import Arch
from ..runtime.records import to_json


class Report(NamedTuple):
    """A command's answer: `data` for --json, or else `lines`. If it is not `ok`, the exit status is 1."""

    data: Any
    lines: Iterable[str]
    ok: bool = True


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Align the columns. On a terminal the last column is wrapped, and in a pipe each row is one line."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    lines = []
    for *cells, last in rows:
        start = indent + "".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=True))
        lines += wrap(last, start, " " * len(start))
    return lines


def wrap(text: str, first: str = "", later: str = "  ") -> list[str]:
    if not sys.stdout.isatty() or not text:
        return [(first + text).rstrip()]
    width = max(shutil.get_terminal_size().columns, len(first) + 20)
    return textwrap.wrap(
        text,
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_on_hyphens=False,
        break_long_words=False,
    )


def printable(text: str) -> str:
    """Escape control characters, so that a file name in an archive cannot send commands to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def listed(options: Iterable[str]) -> list[str]:
    """Collect the words of an option that may be repeated or may hold a list."""
    return [word for option in options for word in re.split(r"[,;\s]+", option.lower()) if word]


def arch_data(arch: Arch) -> dict[str, Any]:
    """Return a registry entry for --json, under the registry's own keys."""
    return {"capability": str(arch.capability), **to_json(arch), "family": arch.family or None}
