"""Time wheel builds beside torch's cpp_extension and scikit-build-core. See docs/build-speed.md."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from projects import BUILDERS, SOURCES, create

from hatch_cudaarch import load_registry, resolve
from hatch_cudaarch.binaries.scan import scan
from hatch_cudaarch.planning.requirements import find_shared_library
from hatch_cudaarch.settings.environment import Environment
from hatch_cudaarch.toolchain.discovery import first_toolkit
from hatch_cudaarch.toolchain.toolkit import Toolkit

CORES = len(os.sched_getaffinity(0))


def timed_build(folder: Path, backend: str, env: dict[str, str], arches: str) -> float:
    """Time the backend's build_wheel in a new process, as pip calls it."""
    command = [sys.executable, "-c", f"import {backend} as backend; backend.build_wheel('dist')"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"{backend} failed:\n{done.stdout[-1000:]}{done.stderr[-1000:]}")
    (binary,) = scan(folder / "dist", lambda *_: None).binaries
    if {fatbin.targets for fatbin in binary.fatbins if not fatbin.is_empty} != {frozenset(resolve(arches))}:
        raise SystemExit(f"{backend} built other targets than {arches}")
    return seconds


def measure(builder: str, workload: str, arches: str, toolkit: Toolkit) -> str:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # The other builders link -lcudart, a name that pip's toolkit lacks.
        (work / "libcudart.so").symlink_to(str(find_shared_library("cudart", toolkit.wheels, toolkit)))
        env = os.environ | {
            "LIBRARY_PATH": os.pathsep.join(map(str, [work, *toolkit.library_dirs])),
            "CUDA_HOME": str(toolkit.root),
            "CUDACXX": str(toolkit.programs["nvcc"]),
            "TORCH_CUDA_ARCH_LIST": arches,
            "MAX_JOBS": str(CORES),
            "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
            **{
                variable: str(work / "cache")
                for variable in ("HATCH_CUDAARCH_CACHE", "CCACHE_DIR", "SCCACHE_DIR")
            },
            # These make ccache and sccache treat the two checkouts as one.
            "CCACHE_BASEDIR": str(work),
            "SCCACHE_BASEDIRS": f"{work}/first:{work}/second",
            "TMPDIR": str(work),
        }
        backend = create(work / "first", builder, workload, arches)
        times = {"cold": timed_build(work / "first", backend, env, arches)}
        launcher = BUILDERS[builder][1]
        # The other builders keep nothing between checkouts, so for them this is the cold build again.
        if launcher or builder == "hatch-cudaarch":
            create(work / "second", builder, workload, arches)
            times["another checkout"] = timed_build(work / "second", backend, env, arches)
            if len(SOURCES[workload]) > 1:
                with min((work / "second/csrc").iterdir()).open("a") as source:
                    source.write("int edited;\n")
                times["one file edited"] = timed_build(work / "second", backend, env, arches)
        if launcher == "sccache":
            subprocess.run(["sccache", "--stop-server"], env=env, capture_output=True)
    return f"{workload:6}{builder:27}" + "  ".join(
        f"{what} {seconds:.1f} s" for what, seconds in times.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SOURCES, default=list(SOURCES))
    plain = [name for name, (_, launcher) in BUILDERS.items() if not launcher]
    parser.add_argument("--builders", nargs="+", choices=BUILDERS, default=plain)
    parser.add_argument("--arches", default="8.0;9.0;12.0")
    parser.add_argument(
        "--together", action="store_true", help="all builders at once, where cores are to spare"
    )
    parser.add_argument("--rounds", type=int, default=1, help="take turns this often, where timing is noisy")
    options = parser.parse_args()

    toolkit = first_toolkit(Environment.current(), load_registry().cuda)
    print(f"{CORES} cores, CUDA {toolkit.full_version}, {toolkit.host.banner}, targets {options.arches}")
    with ThreadPoolExecutor(len(options.builders) if options.together else 1) as threads:
        for workload in options.workloads:
            runs = [
                threads.submit(measure, name, workload, options.arches, toolkit)
                for name in options.builders * options.rounds
            ]
            for run in runs:
                print(run.result(), flush=True)


if __name__ == "__main__":
    main()
