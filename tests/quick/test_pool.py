"""The pool, and the limits that it takes from the machine."""

import math
import os
import sys

import pytest
from support import write

from hatch_cudaarch.compiling.pool import Command, Cost, Job, Pool
from hatch_cudaarch.compiling.resources import free_memory, usable_cores
from hatch_cudaarch.settings.environment import Environment


class Recorder:
    """Adds jobs to a pool, and records the order in which they start and how many run at once."""

    def __init__(self, slots, memory=math.inf):
        self.pool = Pool(slots, memory)
        self.started, self.running, self.most_running = [], 0, 0

    def add(self, name, cost, after=(), on_exit=lambda: None, arguments=("true",)):
        def finish(_):
            self.running -= 1
            on_exit()

        def start():
            self.started.append(name)
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            return Command(arguments, os.curdir, Environment.current(), finish)

        return self.pool.add(Job(start, after, lambda: cost))


@pytest.mark.parametrize(
    ("slots", "memory", "costs", "order", "most_running"),
    [
        (2, math.inf, [Cost(1), Cost(3), Cost(2), Cost(9)], [3, 1, 2, 0], 2),
        (8, 7, [Cost(0, 3)] * 5, [0, 1, 2, 3, 4], 2),
        (8, 1, [Cost(0, 3)] * 2, [0, 1], 1),
    ],
    ids=["slots", "memory", "a job larger than all memory"],
)
def test_the_pool_keeps_to_its_limits(slots, memory, costs, order, most_running):
    jobs = Recorder(slots, memory)
    for number, cost in enumerate(costs):
        jobs.add(number, cost)
    jobs.pool.run()
    assert (jobs.started, jobs.most_running) == (order, most_running)


def test_a_job_that_was_just_unblocked_or_added_competes_for_the_free_slot():
    jobs = Recorder(1)
    jobs.add("ready all along", Cost(1))
    chain = jobs.add("first", Cost(5), on_exit=lambda: jobs.add("added", Cost(3)))
    for _ in range(50):
        chain = jobs.pool.add(Job(lambda: None, [chain]))
    jobs.add("unblocked", Cost(4), after=[chain])
    jobs.pool.run()
    assert jobs.started == ["first", "unblocked", "added", "ready all along"]


def test_an_error_kills_the_running_jobs_and_starts_no_more():
    jobs = Recorder(2)
    # This job never ends by itself, and `run` waits for its output, so the test ends only if it is killed.
    jobs.add("endless", Cost(3), arguments=[sys.executable, "-c", "import signal; signal.pause()"])
    jobs.add("failing", Cost(2), on_exit=lambda: 1 / 0)
    jobs.add("later", Cost(1))
    with pytest.raises(ZeroDivisionError):
        jobs.pool.run()
    assert jobs.started == ["endless", "failing"]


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
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write(tmp_path, {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 100 kB\n"})
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (64, 102400)
    write(tmp_path, GROUPS[version])
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (2, 4000)
