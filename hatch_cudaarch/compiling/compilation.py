"""Turn the compilation of one source into jobs for the pool.

nvcc runs a file's host front end, then each target, then the host compiler, one after another. Here
those same steps become separate jobs, so that they run in parallel.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..toolchain.process import Answer
from ..toolchain.toolkit import read_profile
from .commands.unit import OBJECT_NAME, Unit
from .compile_errors import compile_error
from .nvcc_steps import Kind, Step, read_steps
from .pool import Command, Cost, Job, Pool

# A front end peaks near 3 GB on the 10 MB that torch/extension.h expands to.
_MEMORY_PER_SOURCE_BYTE = 300
# The job with the most work behind it goes first, so that no core is idle at the end.
# A job's urgency is one of these factors times the size of its preprocessed source.
_URGENCY_OF_EARLY_STEP, _URGENCY_OF_HOST_SOURCE, _URGENCY_OF_LAST_STEP = 2, 1.5, 1
# The front ends touch gigabytes of memory, and glibc's malloc uses huge pages only if it is told to.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Compilation:
    def __init__(self, unit: Unit, folder: Path, pool: Pool) -> None:
        self.unit, self.folder = unit, folder
        self.object = folder / OBJECT_NAME
        self.warnings: dict[str, None] = {}
        """What the tools printed. Each target repeats a warning, so this is a dict used as an ordered set."""
        self._pool = pool
        environment = unit.build.environment
        self._environment = environment.with_variables({**_HUGE_PAGES, **environment.variables})
        self._dependency_files: list[Path] = []
        self._preprocessed_bytes = 0

    def schedule(self, on_done: Callable[[], None]) -> None:
        """Add the jobs to the pool. `on_done` is called once `self.object` exists."""
        arguments = self.unit.prepare(self.folder)
        if self.unit.is_cuda:
            add_steps = partial(self._add_steps, on_done=on_done)
            self._pool.add(Job(lambda: self._command([*arguments, "--dryrun"], then=add_steps)))
        else:
            size = self.unit.build.binding.typical_source_bytes
            cost = Cost(_URGENCY_OF_HOST_SOURCE * size, _MEMORY_PER_SOURCE_BYTE * size)
            job = self._pool.add(
                Job(lambda: self._command(self._listing_headers(arguments)), cost=lambda: cost)
            )
            self._pool.add(Job(on_done, after=[job]))

    def included_files(self) -> set[str]:
        """Return what any pass included, since one target may include a header that another does not."""
        rules = (os.fsdecode(path.read_bytes()) for path in self._dependency_files if path.exists())
        prerequisites = (rule.replace("\\\n", " ").partition(":")[2] for rule in rules)
        words = (word for text in prerequisites for word in re.findall(r"(?:\\[ #]|\S)+", text))
        files = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
        return {file for file in files if not file.startswith(f"{self.folder}/")}

    def _listing_headers(self, arguments: Sequence[str]) -> list[str]:
        self._dependency_files.append(self.folder / f"{len(self._dependency_files)}.includes")
        return [*arguments, "-MD", "-MT", "unit", "-MF", str(self._dependency_files[-1])]

    def _add_steps(self, dryrun: str, on_done: Callable[[], None]) -> None:
        self._environment = self._environment.with_variables(read_profile(dryrun))
        jobs: dict[Step, Job] = {}
        id_maker = None
        for number, step in enumerate(read_steps(dryrun)):
            after = [jobs[earlier] for earlier in step.after]
            if not jobs:
                # The first step preprocesses the source, and that size ranks all later steps.
                job = Job(partial(self._step_command, step))
            elif id_maker and step.module_id_file:
                job = self._running_ahead(step, after, id_maker, Path(f"{step.module_id_file}.{number}"))
            else:
                job = Job(partial(self._step_command, step), after, partial(self._cost, step))
            jobs[step] = self._pool.add(job)
            id_maker = job if step.makes_module_id else id_maker
        self._pool.add(Job(on_done, after=list(jobs.values())))

    def _running_ahead(self, step: Step, after: list[Job], id_maker: Job, own_id: Path) -> Job:
        """Start a target's front end without waiting for the step that makes the module id.

        The target derives the id itself. The returned job runs it again if the two ids turn out to differ.
        """

        def first_try() -> Command:
            return self._step_command(
                step, None if id_maker.is_finished else step.making_own_module_id(own_id)
            )

        def second_try() -> Command | None:
            differs = own_id.exists() and own_id.read_bytes() != Path(str(step.module_id_file)).read_bytes()
            return self._step_command(step) if differs else None

        cost = partial(self._cost, step)
        return Job(second_try, [self._pool.add(Job(first_try, after, cost)), id_maker], cost)

    def _cost(self, step: Step) -> Cost:
        size = self._preprocessed_bytes
        factor = _URGENCY_OF_LAST_STEP if step.kind is Kind.HOST_COMPILE else _URGENCY_OF_EARLY_STEP
        is_light = step.kind in (Kind.PREPROCESS, Kind.OTHER)
        # The step that makes the module id wins a tie, so that fewer targets have to guess the id.
        return Cost(factor * size + step.makes_module_id, 0 if is_light else _MEMORY_PER_SOURCE_BYTE * size)

    def _step_command(self, step: Step, changed: list[str] | None = None) -> Command:
        def after_step(_: str) -> None:
            if step.output and step.kind is Kind.PREPROCESS:
                self._preprocessed_bytes = max(self._preprocessed_bytes, Path(step.output).stat().st_size)
            if step.output and step.writes_line_info:
                self._hide_paths_in(Path(step.output))

        arguments = (
            self._listing_headers(step.command) if step.runs_host_compiler else changed or step.command
        )
        return self._command(arguments, step.target, after_step)

    def _hide_paths_in(self, ptx: Path) -> None:
        """Each .file directive has a full path, and ptxas adds the file's time unless the PTX gives one."""

        def hide(line: re.Match[bytes]) -> bytes:
            return os.fsencode(self.unit.build.names.hide(os.fsdecode(line[1]), "{}") + ", 1, 1")

        ptx.write_bytes(re.sub(rb'(\t\.file\t[0-9]+ ".*").*', hide, ptx.read_bytes()))

    def _command(
        self, arguments: Sequence[str], target: str = "", then: Callable[[str], None] | None = None
    ) -> Command:
        """`then` gets the command's output if it succeeds."""

        def on_exit(answer: Answer) -> None:
            # nvcc starts each line of its --dryrun listing with "#$".
            messages = "\n".join(line for line in answer.text.splitlines() if not line.startswith("#$"))
            if not answer.ok:
                raise compile_error(self.unit, target, answer._replace(text=messages))
            self.warnings[messages.strip()] = None
            if then:
                then(answer.text)

        return Command(arguments, self.unit.build.library.base, self._environment, on_exit)
