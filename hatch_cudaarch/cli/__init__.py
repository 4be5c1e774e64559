"""The command line. Each command is a module with `run(options) -> Report`, imported when it is used."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..arches.formats import FORMATS
from ..errors import CudaArchError
from .output import Report, printable

BAD_INPUT = 2
# As a shell reports SIGINT and SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hatch-cudaarch",
        description="CUDA architectures: what they can do, what to build for them, and what a wheel covers.",
        epilog='Exit status: 0; 1 for "no" (not covered, a check failed); 2 for bad input.',
    )
    overlay = {"action": "append", "metavar": "FILE", "help": "overlay the registry with this file"}
    parser.add_argument("--registry", dest="overlays", default=[], **overlay)  # type: ignore[arg-type]
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("--json", action="store_true", help="answer in JSON")
        added.add_argument("--registry", default=[], **overlay)  # type: ignore[arg-type]
        return added

    listing = command("list", "the registry as a table")
    listing.add_argument("--feature", action="append", default=[], help="only GPUs with this feature")
    listing.add_argument("--cuda", metavar="VERSION", help="only GPUs that this CUDA release builds")

    show = command("show", "all about one GPU, and which targets run on it")
    show.add_argument("gpu", nargs="+", help='a capability (12.1), a product ("RTX 5090") or native')

    resolve = command("resolve", "the targets for a list of GPUs")
    resolve.add_argument("list", nargs="+", help='such as "8.0;9.0a;12.1+PTX", Hopper, all or native')
    resolve.add_argument(
        "--requires", action="append", default=[], metavar="FEATURE", help="every GPU needs it"
    )
    resolve.add_argument(
        "--prefers", action="append", default=[], metavar="FEATURE", help="used where it exists"
    )
    resolve.add_argument("--shared-memory", type=int, metavar="BYTES", help="what one block needs")
    resolve.add_argument("--cuda", metavar="VERSION", help="the CUDA release that must build them")
    resolve.add_argument("--format", choices=FORMATS, default="targets", help="the tool that will read them")

    plan = command("plan", "what a build would do; compiles nothing")
    plan.add_argument("project", nargs="?", type=Path, default=Path(), help="its folder (default: this one)")

    inspect = command("inspect", "which GPUs a wheel, library, object, executable or folder covers")
    inspect.add_argument("path", type=Path)
    inspect.add_argument(
        "--gpu", action="append", default=[], help="exit 1 unless covered: 12.1, a product, native"
    )
    inspect.add_argument("--strict", action="store_true", help="with --gpu, every fatbin must cover it")

    command("doctor", "GPUs, driver, toolkits, compiler and torch, and what does not fit")
    command("check", "the registry against the toolkit's own ptxas")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.overlays += options.registry
    try:
        report: Report = importlib.import_module(f"{__name__}.{options.command}_command").run(options)
        print(
            json.dumps(report.data, indent=2) if options.json else printable("\n".join(report.lines)),
            flush=True,
        )
    except CudaArchError as error:
        print(printable(str(error)), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Or Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return 0 if report.ok else 1
