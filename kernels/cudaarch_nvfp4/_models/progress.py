"""Show how far a long job has come."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 2


def progress(items: Iterable[Item], action: str, unit: str) -> Iterable[Item]:
    from tqdm.auto import tqdm  # type: ignore[import-untyped, unused-ignore]

    shown: Iterable[Item] = tqdm(items, desc=action, unit=unit, delay=_QUIET_SECONDS)
    return shown
