"""The error that a user's mistake raises, and help in wording it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class CudaArchError(Exception):
    """The headline says what cannot be done. The details say why, and what to do about it."""

    def __init__(self, headline: str, *details: str) -> None:
        super().__init__(headline, *details)
        self.headline = headline
        self.details = [line for detail in details for line in detail.splitlines()]

    def __str__(self) -> str:
        return "\n  ".join([f"hatch-cudaarch: {self.headline}", *self.details])


def raise_together(errors: Sequence[CudaArchError]) -> None:
    """Raise any `errors` as one, so that the user can fix them all before the next try."""
    distinct = list({str(error): error for error in errors}.values())
    if len(distinct) == 1:
        raise distinct[0]
    if distinct:
        entries = ("\n    ".join([f"- {error.headline}", *error.details]) for error in distinct)
        raise CudaArchError(f"{len(distinct)} problems", *entries)


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Offer the nearest of `known` for a misspelt `word`. If none is near, list them or say `otherwise`."""
    import difflib

    choices = list(known)
    anagrams = [choice for choice in choices if sorted(choice) == sorted(word.lower())]
    if nearest := anagrams or difflib.get_close_matches(word.lower(), choices, n=1):
        return f'did you mean "{nearest[0]}"?'
    return otherwise or f"the choices are: {', '.join(choices)}"
