"""Text for a terminal or a pipe."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..arches.model import Arch


class Report(NamedTuple):
    data: Any
    lines: Iterable[str]
    ok: bool = True


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Aligned columns. A terminal gets the last one wrapped; a pipe gets a line for each row."""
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
    """File names in a stranger's archive must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def listed(options: Iterable[str]) -> list[str]:
    """An option may be repeated, or hold a list."""
    return [word for option in options for word in re.split(r"[,;\s]+", option.lower()) if word]


def arch_data(arch: Arch) -> dict[str, Any]:
    """With the registry's keys."""
    return {
        "capability": str(arch.capability),
        "generation": arch.generation,
        "family": arch.family or None,
        "products": arch.products,
        "min-cuda": str(arch.min_cuda),
        "max-cuda": arch.max_cuda and str(arch.max_cuda),
        "renamed-to": arch.renamed_to and str(arch.renamed_to),
        "jetson": arch.jetson,
        "suffixes": arch.suffixes,
        "shared-memory-per-block": arch.shared_memory_per_block,
        "shared-memory-per-sm": arch.shared_memory_per_sm,
        "threads-per-sm": arch.threads_per_sm,
        "features": arch.features,
    }
