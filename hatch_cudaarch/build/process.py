"""Ask a tool a short question."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import CudaArchError


class Answer(NamedTuple):
    ok: bool
    text: str


def tool_environment(**variables: str) -> dict[str, str]:
    # Tools' words are matched here and there, so they must not be translated.
    return {**os.environ, "LC_ALL": "C", **variables}


def ask(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Answer:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env or tool_environment(),
            cwd=cwd,
        )
    except OSError as error:
        raise CudaArchError(f"cannot run {command[0]}: {error.strerror}") from None
    return Answer(done.returncode == 0, os.fsdecode(done.stdout))
