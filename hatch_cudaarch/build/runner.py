"""Compile, link and verify all libraries in one pool, and show progress."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..arches.model import Registry
from .cache import ObjectCache
from .compiler import Compilation
from .fingerprint import tools_digest
from .linker import link
from .pool import Pool, all_of
from .resources import free_memory, job_limit
from .source_files import SourceFiles
from .store import open_store
from .units import Context, Unit, object_in
from .verify import verify

HEARTBEAT_SECONDS = 20


class Runner:
    def __init__(self, registry: Registry, work: Path, report: Callable[[str], None]) -> None:
        self._registry, self._work, self._report = registry, work, report
        self._pool = Pool(job_limit(), free_memory())
        self._store = open_store()
        self._started = time.monotonic()
        self._objects: dict[Unit, Path] = {}
        self._pending: list[Unit] = []
        self._to_compile = 0
        # Enough to choose an order from, and few enough that their intermediate files stay small.
        self._open_files = asyncio.Semaphore(max(32, 2 * self._pool.jobs))
        # Saving reads every header, which the link need not wait for.
        self._saver = ThreadPoolExecutor(1)
        self._saves: list[Future[None]] = []

    def build(self, outputs: Mapping[Path, Context]) -> None:
        tools = ""
        if self._store and outputs:
            first = next(iter(outputs.values()))
            tools = tools_digest(first.toolkit, [first.toolkit.host, first.host])
        libraries, files = [], SourceFiles()
        for output, context in outputs.items():
            cache = ObjectCache(self._store, context, tools, files) if self._store else None
            units = list(context.units(self._registry))
            for unit in units:
                self._look_up(unit, cache)
            libraries.append((output, context, units, cache))
        self._to_compile = len(self._pending)
        cached = len(self._objects) - self._to_compile
        self._report(
            f"sources: {self._to_compile} to compile, {cached} from the cache (jobs: {self._pool.jobs})"
        )

        async def build_all() -> None:
            heartbeat = asyncio.ensure_future(self._heartbeat())
            await all_of(self._build_library(*library) for library in libraries)
            heartbeat.cancel()

        try:
            asyncio.run(build_all())
        finally:
            for save in self._saves:
                save.result()
            if self._store:
                self._store.trim()
        if self._store and self._store.write_error:
            self._report(
                f"the cache at {self._store.folder} was not updated: {self._store.write_error.strerror}"
            )

    def _look_up(self, unit: Unit, cache: ObjectCache | None) -> None:
        path = self._objects[unit] = self._work / f"{len(self._objects)}.o"
        if content := cache and cache.get(unit):
            path.write_bytes(content)
        else:
            self._pending.append(unit)

    async def _build_library(
        self, output: Path, context: Context, units: list[Unit], cache: ObjectCache | None
    ) -> None:
        await all_of([self._compile(unit, cache) for unit in units if unit in self._pending])
        await link(context, [self._objects[unit] for unit in units], output, self._pool)
        verify(output, units, context.library.module)

    async def _compile(self, unit: Unit, cache: ObjectCache | None) -> None:
        path = self._objects[unit]
        compilation = Compilation(unit, path.with_suffix(""), self._pool)
        async with self._open_files if unit.is_cuda else contextlib.nullcontext():
            await compilation.run()
        object_in(compilation.folder).replace(path)
        verify(path, [unit], f"{unit.source} of {unit.context.library.module}")
        if cache:
            self._saves.append(
                self._saver.submit(cache.put, unit, compilation.included_files(), path.read_bytes())
            )
        shutil.rmtree(compilation.folder)
        self._pending.remove(unit)
        lines = [
            self._progress(f"compiled {unit.source}"),
            *filter(None, map(str.strip, compilation.warnings)),
        ]
        self._report("\n".join(lines))

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            names = [unit.source for unit in self._pending]
            self._report(
                self._progress(f"still to finish: {', '.join(names[:3])}{', ...' * (len(names) > 3)}")
            )

    def _progress(self, text: str) -> str:
        done = self._to_compile - len(self._pending)
        return f"[{done}/{self._to_compile}, {time.monotonic() - self._started:.0f} s] {text}"
