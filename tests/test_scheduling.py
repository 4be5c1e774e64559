"""The pool, and running nvcc's steps in it."""

import asyncio
import math
import os
import shutil

import pytest
from support import library, project, run, toolkit_home, write

from hatch_cudaarch import CudaArchError
from hatch_cudaarch.build.bindings import binding_of
from hatch_cudaarch.build.builder import select_for
from hatch_cudaarch.build.compiler import Compilation
from hatch_cudaarch.build.pool import Cost, Pool, all_of
from hatch_cudaarch.build.resources import free_memory, job_limit
from hatch_cudaarch.build.units import Context, object_in
from hatch_cudaarch.hook.project import load_config

PRIVATE = """
    namespace { __device__ int counter; template <int N> __global__ void k() { counter += N; } }
    static int launched = [] { k<3><<<1, 1>>>(); return 1; }();
"""
SOURCES = {
    "with a public symbol": PRIVATE + "int api() { return launched; }",
    "with none": PRIVATE,
    # The module's name comes from its first public symbol, so the two sides make different ones here.
    "with one on the host side only": "#ifndef __CUDA_ARCH__\nint first() { return 1; }\n#endif\n"
    + PRIVATE
    + "int api;",
}


@pytest.mark.parametrize(
    ("source", "release"),
    [
        *((source, None) for source in SOURCES),
        ("with a public symbol", "12.9"),
        ("with a public symbol", "13.5"),
    ],
)
def test_objects_are_those_of_plain_nvcc(tmp_path, monkeypatch, source, release):
    monkeypatch.setenv("CUDAARCHS", "8.0+PTX;12.1a")
    if release:
        monkeypatch.setenv("CUDA_HOME", str(toolkit_home(release)))
    flags = (
        'nvcc-flags = ["--threads 4", "-Xfatbin -compress-all"]' if source == "with none" or release else ""
    )
    folder = project(tmp_path / "project", library(flags), {"csrc/k.cu": SOURCES[source]})
    config = load_config(folder)
    selection = select_for(config)
    (plan,) = selection.plan.libraries
    (unit,) = Context(plan, binding_of(plan.library, None), selection.toolkit, selection.toolkit.host).units(
        config.registry
    )

    work = tmp_path / "work"
    asyncio.run(Compilation(unit, work, Pool(8, math.inf)).run())
    side_by_side = object_in(work).read_bytes()
    names = {path.read_text() for path in work.glob("*.module_id*")}
    assert len(list(work.glob("*.module_id*"))) > 1, "no target ran ahead of the host side"
    assert len(names) == (2 if "host side only" in source else 1)
    shutil.rmtree(work)
    run(*unit.prepare(work), cwd=folder).succeeded()
    assert object_in(work).read_bytes() == side_by_side


def schedule(pool, costs):
    """The order in which jobs start, and the most that run at once."""
    started, running = [], []

    async def job(index, cost):
        async with pool.slot(lambda: cost):
            started.append((index, len(running) + 1))
            running.append(index)
            await asyncio.sleep(0.01)
            running.remove(index)

    async def main():
        await all_of(job(*each) for each in enumerate(costs))

    asyncio.run(main())
    return [index for index, _ in started], max(count for _, count in started)


def test_the_pool_keeps_to_its_limits():
    assert schedule(Pool(2, math.inf), [Cost(1), Cost(3), Cost(2), Cost(9)]) == ([3, 1, 2, 0], 2)
    assert schedule(Pool(8, 7), [Cost(0, 3)] * 5)[1] == 2
    assert schedule(Pool(8, 1), [Cost(0, 3)] * 2) == ([0, 1], 1)


GROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/job\n",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/job/memory.max": "5000\n",
        "sys/fs/cgroup/pod/job/memory.stat": "anon 1000\nfile 3000\nanon_thp 7\n",
    },
    "version 1": {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
        "sys/fs/cgroup/memory/memory.stat": "rss 5\ntotal_rss 1000\n",
    },
}


@pytest.mark.parametrize("version", GROUPS)
def test_container_limits(tmp_path, monkeypatch, version):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write(tmp_path, {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 100 kB\n"})
    assert (job_limit(tmp_path), free_memory(tmp_path)) == (64, 102400)
    write(tmp_path, GROUPS[version])
    assert (job_limit(tmp_path), free_memory(tmp_path)) == (2, 4000)


def test_max_jobs(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", " 3\r")
    assert job_limit() == 3
    monkeypatch.setenv("MAX_JOBS", "0")
    with pytest.raises(CudaArchError, match="MAX_JOBS"):
        job_limit()
