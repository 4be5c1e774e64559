"""Read what was built back against the plan."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..binary import read_fatbins
from ..errors import CudaArchError
from ..runtime import Target
from .host import FLAG_VARIABLES
from .library import Library
from .units import Unit


def verify(path: Path, units: Sequence[Unit], subject: str) -> None:
    """Each CUDA source must have given one fatbin with its planned images, and there must be no other."""
    planned = Counter(frozenset(unit.targets) for unit in units if unit.is_cuda)
    found = Counter(fatbin.targets for fatbin in read_fatbins(path))
    if found == planned:
        return
    suspects = [f'{name}="{os.environ[name]}"' for name in FLAG_VARIABLES if os.environ.get(name)]
    raise CudaArchError(
        f"verification failed: {subject} does not hold the planned images",
        *(f"planned: {_listed(targets)}" for targets in planned - found),
        *(f"found:   {_listed(targets)}" for targets in found - planned),
        f"take the architecture flags out of {' and '.join(suspects)}"
        if suspects
        else "look for architecture flags in an options file or nvcc wrapper, or a static CUDA library",
    )


def is_importable(path: Path, library: Library) -> bool:
    """TORCH_LIBRARY operators are loaded, not imported; any other module needs its entry point."""
    if library.binding == "c":
        return False
    entry_points = {name.decode() for name in re.findall(rb"\0PyInit_(\w+)(?=\0)", path.read_bytes())}
    if library.name in entry_points or (library.binding == "torch" and not entry_points):
        return bool(entry_points)
    others = f"its sources define the module {', '.join(sorted(entry_points))}" if entry_points else ""
    raise CudaArchError(
        f"{library.module} could not be imported, as it has no PyInit_{library.name}",
        others,
        'give the library and the module the same name, or set binding = "c" to load it with ctypes',
    )


def _listed(targets: Iterable[Target]) -> str:
    return " ".join(map(str, sorted(targets)))
