"""Read environment variables as people really set them."""

from __future__ import annotations

import os
import shlex

from .errors import CudaArchError


def setting(variable: str) -> str:
    """A variable's value, without the spaces and quotes that an env file leaves around it."""
    return os.environ.get(variable, "").strip().strip("\"'")


def words_of(variable: str) -> list[str]:
    """A variable that holds flags."""
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CudaArchError(f"cannot read {variable}={os.environ[variable]!r}: {error}") from None
