"""Compile one source in the pool.

nvcc runs a file's host parse, and then each target, in a row. Here its own steps run side by side.
"""

from __future__ import annotations

import asyncio
import os
import re
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..errors import CudaArchError
from . import nvidia_wheels
from .nvcc_steps import Step, read_steps
from .pool import Cost, Outcome, Pool, all_of, at_once
from .process import tool_environment
from .toolkit import read_variables
from .units import Unit

# A front end peaks near 3 GB on the 10 MB that torch/extension.h expands to.
_MEMORY_PER_BYTE = 300
# The front ends touch gigabytes, and glibc's malloc asks for huge pages only when told to.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_MAX_ERROR_LINES = 80


class Compilation:
    def __init__(self, unit: Unit, folder: Path, pool: Pool) -> None:
        self.unit, self.folder, self.pool = unit, folder, pool
        self.warnings: dict[str, None] = {}
        self._env = _HUGE_PAGES | tool_environment()
        self._size = 0

    async def run(self) -> None:
        command = self.unit.prepare(self.folder)
        if self.unit.is_cuda:
            await self._run_steps(command)
        else:
            size = self.unit.context.binding.source_size
            async with self.pool.slot(lambda: Cost(1.5 * size, _MEMORY_PER_BYTE * size)):
                await self._execute(self._listing_includes(command, 0))

    def included_files(self) -> set[str]:
        """Of every pass: one target may include what another does not."""
        rules = (
            os.fsdecode(path.read_bytes()).replace("\\\n", " ") for path in self.folder.glob("*.includes")
        )
        words = (word for rule in rules for word in re.findall(r"(?:\\[ #]|\S)+", rule.partition(":")[2]))
        files = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
        return {file for file in files if not file.startswith(f"{self.folder}/")}

    def _listing_includes(self, command: Sequence[str], index: int) -> list[str]:
        return [*command, "-MD", "-MT", "unit", "-MF", str(self.folder / f"{index}.includes")]

    async def _run_steps(self, command: list[str]) -> None:
        async with self.pool.slot(at_once):
            dryrun = await self._execute([*command, "--dryrun"])
        self.warnings = dict.fromkeys(line for line in dryrun.splitlines() if not line.startswith("#$"))
        self._env.update(read_variables(dryrun))
        self._steps = read_steps(dryrun)
        self._tasks = {step: asyncio.ensure_future(self._run_step(step)) for step in self._steps}
        await all_of(self._tasks.values())

    async def _run_step(self, step: Step) -> None:
        index = self._steps.index(step)
        for earlier in step.after:
            await self._tasks[earlier]
        command = self._listing_includes(step.command, index) if step.is_host_compiler else step.command
        if step.module_id_file and not step.makes_module_id:
            await self._run_ahead(step, step.module_id_file)
        else:
            # The first step tells the size, which decides the order of all the others.
            async with self.pool.slot(partial(self._cost, step) if index else at_once):
                await self._execute(command, step.target)
        if step.kind == "preprocess" and step.output:
            self._size = max(self._size, Path(step.output).stat().st_size)
        if step.kind == "parse" and step.output and "-generate-line-info" in command:
            self._hide_paths(Path(step.output))

    async def _run_ahead(self, step: Step, id_file: str) -> None:
        """Do not wait for the step that names the module: make the name too, and check it afterwards."""
        maker = next(self._tasks[each] for each in self._steps if each.makes_module_id)
        own_file = Path(f"{id_file}.{self._steps.index(step)}")
        async with self.pool.slot(partial(self._cost, step)):
            is_ahead = not maker.done()
            await self._execute(
                step.making_own_module_id(str(own_file)) if is_ahead else step.command, step.target
            )
        await maker
        if is_ahead and own_file.read_bytes() != Path(id_file).read_bytes():
            async with self.pool.slot(partial(self._cost, step)):
                await self._execute(step.command, step.target)

    def _cost(self, step: Step) -> Cost:
        """What has the most work behind it goes first, so that no core idles at the end."""
        urgency = self._size * (1 if step.kind == "compile" else 2) + step.makes_module_id
        is_light = step.kind in ("preprocess", "other")
        return Cost(urgency, 0 if is_light else _MEMORY_PER_BYTE * self._size)

    def _hide_paths(self, ptx: Path) -> None:
        """Line information has each file's full path, and its time unless one is given here."""

        def hide(line: re.Match[bytes]) -> bytes:
            return os.fsencode(self.unit.context.names.hide(os.fsdecode(line[1]), "{}") + ", 1, 1")

        ptx.write_bytes(re.sub(rb'(\t\.file\t[0-9]+ ".*").*', hide, ptx.read_bytes()))

    async def _execute(self, command: Sequence[str], target: str = "") -> str:
        outcome = await self.pool.execute(command, self.unit.context.library.base, self._env)
        if outcome.status:
            raise self._failure(outcome, target)
        self.warnings[outcome.output] = None
        return outcome.output

    def _failure(self, outcome: Outcome, digits: str) -> CudaArchError:
        unit = self.unit
        headline = f"{unit.source} of {unit.context.library.module} does not compile"
        if unit.is_cuda:
            named = [str(target) for target in unit.targets if target.digits == digits]
            everything = " ".join(map(str, unit.targets))
            headline += f" for {named[0]}" if named else f" (for {digits or everything})"
        lines = [line for line in outcome.output.splitlines() if not line.startswith("#$")]
        first_error = next(
            (at for at, line in enumerate(lines) if re.search(r"(error|fatal)\b[^:]*:", line)), 0
        )
        words = lines[max(first_error - 10, 0) :][:_MAX_ERROR_LINES]
        return CudaArchError(headline, *words, self._hint(outcome))

    def _hint(self, outcome: Outcome) -> str:
        if outcome.status == -signal.SIGKILL or "Killed signal" in outcome.output:
            return "the compiler was killed, most likely for lack of memory: set MAX_JOBS lower"
        if not (
            missing := re.search(r"error: '?([^\s':]+)(?:: No such file|' file not found)", outcome.output)
        ):
            return ""
        package = "pybind11" if missing[1].startswith("pybind11/") else None
        if extra := nvidia_wheels.extra_for_header(missing[1]):
            package = nvidia_wheels.requirement(self.unit.context.toolkit.version, [extra])
        if package:
            return f'add "{package}" to `requires` in [build-system], or run: pip install "{package}"'
        if (
            missing[1].startswith(("torch/", "ATen/", "c10/"))
            and self.unit.context.library.binding != "torch"
        ):
            return 'set binding = "torch"'
        return f"add the folder that holds {missing[1]} to include-dirs"
