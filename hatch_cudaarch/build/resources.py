"""How many compilers this machine, or this container, can run at once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import CudaArchError
from ..variables import setting

ROOT = Path("/")


def job_limit(root: Path = ROOT) -> int:
    if value := setting("MAX_JOBS"):
        if not re.fullmatch(r"0*[1-9][0-9]{0,3}", value):
            raise CudaArchError(f'MAX_JOBS="{value}" must be a whole number from 1 to 9999', "or unset it")
        return int(value)
    limits = [len(os.sched_getaffinity(0))]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def free_memory(root: Path = ROOT) -> float:
    """In bytes."""
    limits = [kib * 1024.0 for kib in _field(root / "proc/meminfo", "MemAvailable:")]
    for group in _control_groups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        # Not the whole usage, which counts file cache that the kernel gives up on demand.
        used = _field(group / "memory.stat", "(?:anon|total_rss)")
        limits += [each - sum(used) for each in limit]
    return min(limits, default=math.inf)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, of cgroup version 1 or 2."""
    for controllers, group in re.findall(r"(?m)^[0-9]+:(.*?):/(.*)$", _text(root / "proc/self/cgroup")):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / path for path in (Path(group), *Path(group).parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in re.findall(r"-?[0-9]+", _text(path))]


def _field(path: Path, name: str) -> list[int]:
    return [int(word) for word in re.findall(rf"(?m)^{name}\s+([0-9]+)", _text(path))]
