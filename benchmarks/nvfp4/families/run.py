"""Convert, save and load a tiny model of each family in transformers and diffusers, on the CPU.

    python benchmarks/nvfp4/families/run.py [transformers|diffusers] [NAME...]

Each family's outcomes and tracebacks are written to a JSON file in --results.
"""

from __future__ import annotations

import os

# The libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TQDM_DISABLE="1")

import argparse
import gc
import json
import resource
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from building import build, families
from checks import FAILED, Checks
from outputs import describe

Result = dict[str, Any]

LIBRARIES = ("transformers", "diffusers")
# The parent checks this family once, so that its children inherit what is imported on first use.
_WARM_UP = ("transformers", "llama", "LlamaForCausalLM")
_BUILD_SECONDS, _CHECK_SECONDS = 20, 120
_EXTRA_BYTES = 4 << 30


def check(library: str, family: str, class_name: str, path: Path, folder: Path) -> None:
    result: Result = {"class": class_name, "outcomes": {}, "errors": {}, "tracebacks": {}}
    signal.alarm(_BUILD_SECONDS)
    try:
        tiny = build(library, family, class_name)
        checks = Checks(tiny, folder, result)
    except Exception as error:
        result["outcomes"]["build"], result["errors"]["build"] = "cannot be built", describe(error)
    else:
        runs = "runs on text only" if tiny.remark else "runs"
        result["outcomes"]["build"] = "no inputs found" if tiny.inputs is None else runs
        result["errors"]["build"] = tiny.remark
        path.write_text(json.dumps(result))
        signal.alarm(_CHECK_SECONDS)
        checks.run_all()
    signal.alarm(0)
    path.write_text(json.dumps(result, indent=1))


def check_in_child(library: str, family: str, class_name: str, path: Path) -> None:
    """A family may crash, hang or exhaust memory without ending the run."""
    path.write_text(json.dumps({"outcomes": {"build": "cannot be built"}, "errors": {"build": "killed"}}))
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            status = 1
            try:
                in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (in_use + _EXTRA_BYTES,) * 2)
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
                check(library, family, class_name, path, Path(folder))
                status = 0
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    result = json.loads(path.read_text())
    if status and result["outcomes"]["build"] != "cannot be built":
        result["outcomes"]["process"], result["errors"]["process"] = FAILED, f"it ended with status {status}"
    path.write_text(json.dumps(result | {"seconds": time.monotonic() - start}, indent=1))


def failures(result: Result) -> list[str]:
    failed = (step for step, outcome in result["outcomes"].items() if outcome == FAILED)
    return [f"{step}: {result['errors'][step]}" for step in failed]


def print_summary(results: dict[str, dict[str, Result]]) -> None:
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    findings = defaultdict(list)
    for library, of_library in results.items():
        for family, result in of_library.items():
            counts["families"]["all"][library] += 1
            for step, outcome in result["outcomes"].items():
                counts[step][outcome][library] += 1
            for finding in result.get("audit", ()):
                findings[finding].append(family)
    print(f"\n| step | outcome | {' | '.join(results)} |\n|---|---|{'--:|' * len(results)}")
    for step, outcomes in counts.items():
        for outcome, count in sorted(outcomes.items(), key=lambda item: -item[1].total()):
            print(f"| {step} | {outcome} | {' | '.join(str(count[library]) for library in results)} |")
    print()
    for library, of_library in results.items():
        if shares := [result["share"] for result in of_library.values() if result.get("share")]:
            print(f"- median share of a tiny model's bytes converted, {library}: {median(shares):.0%}")
    for finding, names in findings.items():
        print(f"- {finding}: {', '.join(names)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", nargs="?", choices=LIBRARIES)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a model_type, or a class of diffusers")
    parser.add_argument("--results", type=Path, default=Path(tempfile.gettempdir(), "families"))
    parser.add_argument("--resume", action="store_true", help="run only the families that have no result yet")
    options = parser.parse_args()
    classes = {each: families(each) for each in ([options.library] if options.library else LIBRARIES)}
    if unknown := [name for name in options.names if name not in classes[options.library]]:
        parser.error(f"{options.library} has no family {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        check(*_WARM_UP, Path(folder, "result.json"), Path(folder))
    gc.freeze()

    results: dict[str, dict[str, Result]] = defaultdict(dict)
    for library, of_library in classes.items():
        (options.results / library).mkdir(parents=True, exist_ok=True)
        for family in options.names or of_library:
            path = options.results / library / f"{family}.json"
            if not (options.resume and path.exists() and "seconds" in json.loads(path.read_text())):
                check_in_child(library, family, of_library[family], path)
            results[library][family] = json.loads(path.read_text())
            if failed := failures(results[library][family]):
                print(f"{family}: {'; '.join(failed)}", flush=True)
    print_summary(results)
    return any(failures(result) for of_library in results.values() for result in of_library.values())


if __name__ == "__main__":
    sys.exit(main())
