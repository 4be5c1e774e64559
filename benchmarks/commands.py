"""Time the command line, and `inspect` beside cuobjdump. See docs/cli.md.

python benchmarks/commands.py [BINARY ...]
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

CLI = [sys.executable, "-m", "hatch_cudaarch"]
CUOBJDUMP = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/cuobjdump")


def milliseconds(command: list[str], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    for arguments in (
        ["list"],
        ["show", "RTX 5090"],
        ["resolve", "all", "--prefers", "fp4"],
        ["doctor"],
        ["check"],
    ):
        print(f"{' '.join(arguments):28}{milliseconds([*CLI, *arguments], 11):7.0f} ms")
    for binary in sys.argv[1:]:
        ours = milliseconds([*CLI, "inspect", binary], 3)
        theirs = milliseconds([str(CUOBJDUMP), "--list-elf", "--list-ptx", binary], 3)
        size = Path(binary).stat().st_size / 1e6
        print(f"inspect {Path(binary).name} ({size:.1f} MB): {ours:.0f} ms; cuobjdump {theirs:.0f} ms")


if __name__ == "__main__":
    main()
