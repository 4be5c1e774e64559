"""Compile, link and verify all libraries in one pool, and report progress."""

from __future__ import annotations

import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from ..settings.environment import Environment
from .cache.objects import ObjectCache
from .commands.library_build import LibraryBuild
from .commands.unit import Unit, units_of
from .compilation import Compilation
from .linking import schedule_link
from .pool import Job, Pool
from .resources import free_memory, usable_cores
from .verify import verify

_HEARTBEAT_SECONDS = 20
# A .cu file's intermediate files are large, so only this many are in progress, or two for each slot.
_OPEN_CUDA_SOURCES = 32


class Runner:
    def __init__(
        self,
        outputs: Mapping[LibraryBuild, Path],
        environment: Environment,
        work: Path,
        report: Callable[[str], None],
    ) -> None:
        """`outputs` says where each library goes. `work` is a folder for temporary files."""
        self._started = self._last_heartbeat = time.monotonic()
        self._outputs, self._environment, self._work, self._report = outputs, environment, work, report
        self._pool = Pool(environment.max_jobs or usable_cores(), free_memory())
        self._cache = ObjectCache(list(outputs), environment)
        self._units = {build: list(units_of(build)) for build in outputs}
        every_unit = (unit for units in self._units.values() for unit in units)
        self._objects = {unit: work / f"{number}.o" for number, unit in enumerate(every_unit)}
        self._unfinished = [
            unit for unit, path in self._objects.items() if not self._cache.restore(unit, path)
        ]
        self._to_compile = len(self._unfinished)
        self._unopened = deque(unit for unit in self._unfinished if unit.is_cuda)

    def run(self) -> None:
        cached = len(self._objects) - self._to_compile
        self._report(
            f"sources: {self._to_compile} to compile, {cached} from the cache (jobs: {self._pool.slots})"
        )
        for unit in self._unfinished:
            if not unit.is_cuda:
                self._compile(unit)
        for _ in range(max(_OPEN_CUDA_SOURCES, 2 * self._pool.slots)):
            self._open_next_cuda_source()
        for build in self._outputs:
            self._link_if_compiled(build)
        try:
            self._pool.run(self._heartbeat)
        finally:
            failure = self._cache.close()
        if failure:
            self._report(failure)

    def _open_next_cuda_source(self) -> None:
        if self._unopened:
            self._compile(self._unopened.popleft())

    def _compile(self, unit: Unit) -> None:
        compilation = Compilation(unit, self._objects[unit].with_suffix(""), self._pool)
        compilation.schedule(partial(self._on_compiled, compilation))

    def _on_compiled(self, compilation: Compilation) -> None:
        unit = compilation.unit
        path = compilation.object.replace(self._objects[unit])
        verify(path, [unit], f"{unit.source} of {unit.build.library.module}", self._environment)
        self._cache.save(unit, compilation.included_files(), path)
        shutil.rmtree(compilation.folder)
        self._unfinished.remove(unit)
        self._report(
            "\n".join([self._progress(f"compiled {unit.source}"), *filter(None, compilation.warnings)])
        )
        self._link_if_compiled(unit.build)
        if unit.is_cuda:
            self._open_next_cuda_source()

    def _link_if_compiled(self, build: LibraryBuild) -> None:
        if any(unit.build is build for unit in self._unfinished):
            return
        units, output, module = self._units[build], self._outputs[build], build.library.module
        objects = [self._objects[unit] for unit in units]
        link = schedule_link(build, objects, output, self._work / f"link-{module}", self._pool)
        self._pool.add(Job(partial(verify, output, units, module, self._environment), after=[link]))

    def _heartbeat(self) -> None:
        """One source can take minutes, and a silent build looks like a hung one."""
        if self._unfinished and time.monotonic() - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            names = ", ".join(unit.source for unit in self._unfinished[:3])
            self._report(
                self._progress(f"still to finish: {names}{', ...' if len(self._unfinished) > 3 else ''}")
            )

    def _progress(self, text: str) -> str:
        done = self._to_compile - len(self._unfinished)
        return f"[{done}/{self._to_compile}, {time.monotonic() - self._started:.0f} s] {text}"
