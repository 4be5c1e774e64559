"""The one error that a user's mistake raises."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class CudaArchError(Exception):
    """What cannot be done, then indented lines that say why and what to do."""

    def __init__(self, headline: str, *details: str) -> None:
        super().__init__(headline, *details)
        self.headline = headline
        self.details = [line for detail in details for line in detail.splitlines()]

    def __str__(self) -> str:
        return "\n  ".join([f"hatch-cudaarch: {self.headline}", *self.details])


def raise_together(faults: Sequence[CudaArchError]) -> None:
    """Raise all of `faults` as one error, so that a user mends them in one go."""
    distinct = list({str(fault): fault for fault in faults}.values())
    if len(distinct) == 1:
        raise distinct[0]
    if distinct:
        entries = ("\n    ".join([f"- {fault.headline}", *fault.details]) for fault in distinct)
        raise CudaArchError(f"{len(distinct)} problems", *entries)


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for a misspelt `word`: the nearest of `known`, or else all of them."""
    import difflib

    choices = list(known)
    swapped = [choice for choice in choices if sorted(choice) == sorted(word.lower())]
    nearest = swapped or difflib.get_close_matches(word.lower(), choices, n=1)
    return f'did you mean "{nearest[0]}"?' if nearest else f"the choices are: {', '.join(choices)}"
