"""One pool of processes for a whole build, limited by cores and memory."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import CudaArchError

T = TypeVar("T")
# Turns of the event loop in which the steps that a finished one unblocks can join the queue.
_SETTLING_TURNS = 10


class Cost(NamedTuple):
    urgency: float
    """The highest starts first."""
    memory: float = 0


def at_once() -> Cost:
    """For a short step that others wait on."""
    return Cost(math.inf)


class Outcome(NamedTuple):
    status: int
    output: str


class Pool:
    def __init__(self, jobs: int, memory: float) -> None:
        self.jobs = jobs
        self._memory = memory
        self._running: list[float] = []
        self._waiting: dict[asyncio.Future[float], Callable[[], Cost]] = {}
        self._readers = ThreadPoolExecutor(jobs)

    @contextlib.asynccontextmanager
    async def slot(self, cost: Callable[[], Cost]) -> AsyncIterator[None]:
        """The cost is asked anew while the job waits, since earlier steps tell more of it."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = cost
        self._admit(after_turns=_SETTLING_TURNS)
        memory = await turn
        try:
            yield
        finally:
            self._running.remove(memory)
            self._admit(after_turns=_SETTLING_TURNS)

    def _admit(self, after_turns: int) -> None:
        if after_turns:
            asyncio.get_running_loop().call_soon(self._admit, after_turns - 1)
            return
        while self._waiting and len(self._running) < self.jobs:
            turn = max(self._waiting, key=lambda each: self._waiting[each]().urgency)
            memory = self._waiting[turn]().memory
            if self._running and sum(self._running) + memory > self._memory:
                return
            del self._waiting[turn]
            if not turn.cancelled():
                self._running.append(memory)
                turn.set_result(memory)

    async def execute(self, command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> Outcome:
        """Run a command in a slot that the caller holds. Cancelling kills it, and its children."""
        try:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise CudaArchError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            output, _ = await asyncio.get_running_loop().run_in_executor(self._readers, process.communicate)
        except BaseException:
            if process.returncode is None:
                _kill_with_children(process.pid)
            process.wait()
            raise
        return Outcome(process.returncode, os.fsdecode(output))


def _kill_with_children(pid: int) -> None:
    """Not by a process group of its own, which a signal to the whole build would miss."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
        for other in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{pid}\n".encode() in (other / "status").read_bytes():
                    _kill_with_children(int(other.name))
        os.kill(pid, signal.SIGKILL)


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run all at once. The first failure stops the others."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
