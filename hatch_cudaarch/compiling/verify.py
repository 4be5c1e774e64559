"""Read a built file back, and compare its images with the plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..binaries.fatbin import read_binary
from ..errors import CudaArchError
from ..runtime.targets import Target
from ..settings.environment import Environment
from .commands.unit import Unit


def verify(path: Path, units: Sequence[Unit], subject: str, environment: Environment) -> None:
    """Each CUDA source must have given one fatbin with its planned images, and there must be no other."""
    planned = Counter(frozenset(unit.targets) for unit in units if unit.is_cuda)
    found = Counter(fatbin.targets for fatbin in read_binary(path).fatbins)
    if found == planned:
        return
    advice = "look for architecture flags in an options file or an nvcc wrapper, or for a static CUDA library"
    if suspects := [f'{name}="{" ".join(flags)}"' for name, flags in environment.nvcc_flags.items() if flags]:
        advice = f"take the architecture flags out of {' and '.join(suspects)}"
    raise CudaArchError(
        f"verification failed: {subject} does not hold the planned images",
        *(f"planned: {_listed(targets)}" for targets in planned - found),
        *(f"found:   {_listed(targets)}" for targets in found - planned),
        advice,
    )


def _listed(targets: Iterable[Target]) -> str:
    return " ".join(map(str, sorted(targets)))
