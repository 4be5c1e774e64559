from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import runtime
from ..arches.model import OLDEST_CUDA, Registry
from ..arches.registry import load_registry
from ..arches.request import parse_gpus
from ..errors import CudaArchError
from ..inspection.coverage import Coverage, judge, with_content
from ..inspection.scan import Binary, Findings, scan
from ..runtime import Target, Version
from .output import Report, table, wrap

_PROGRESS_SECONDS = 1.0
_MOST_TARGET_SETS = 3


def run(options: Namespace) -> Report:
    registry = load_registry(*options.overlays)
    if options.strict and not options.gpu:
        raise CudaArchError("--strict needs a GPU to be strict about", "add --gpu 12.1, or --gpu native")
    asked = list(
        dict.fromkeys(capability for text in options.gpu for capability in parse_gpus(text, registry))
    )
    is_native = any(text.strip().lower() == "native" for text in options.gpu)
    driver = runtime.driver() if is_native else runtime.Driver(None)
    for capability in set(asked) - {Version.parse(gpu.capability) for gpu in driver.gpus}:
        registry.arch(capability)
    findings = scan(options.path, _progress())

    lines: list[str] = []
    files = []
    failures = list(_declared_failures(findings, asked, registry))
    for binary in findings.binaries:
        if not (fatbins := with_content(binary.fatbins)):
            continue
        built_with = next(
            (library.cuda for library in findings.declared if library.file == binary.name), None
        )
        coverages = [
            judge(fatbins, each, registry, built_with, driver.cuda) for each in asked or _current(registry)
        ]
        lines += [*_heading(binary), *(_details(coverages) if asked else _overview(coverages)), ""]
        files.append(_file_data(binary, coverages))
        for coverage in coverages if asked else []:
            if not coverage.runs or (options.strict and coverage.runs < coverage.total):
                failures.append(_failure(binary.name, coverage, registry))
    if not files:
        lines.append(f"{options.path} holds no CUDA kernels")
        failures += [f"there is no code for {capability}" for capability in asked]

    notes = list(_notes(findings))
    notes += [
        f"{each} is not in the registry: judged by NVIDIA's general rules"
        for each in asked
        if each not in registry.arches
    ]
    verdicts = [f"no: {failure}" for failure in failures]
    if asked and not failures:
        runs, total = (
            sum(gpu[key] for file in files for gpu in file["gpus"].values()) for key in ("runs", "total")
        )
        verdicts = [
            f"every library has code for {', '.join(map(str, asked))}: {runs} of {total} fatbins in all"
        ]
    lines += [line for text in [*notes, *verdicts] for line in wrap(text)]
    data = {"files": files, "notes": notes, "failures": failures, "covered": not failures if asked else None}
    return Report(data, "\n".join(lines).rstrip().split("\n"), not failures)


def _progress() -> Callable[[int, int], None]:
    last = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _PROGRESS_SECONDS:
            last = time.monotonic()
            print(f"read {done >> 20:,} of {total >> 20:,} MiB", file=sys.stderr)

    return show


def _current(registry: Registry) -> list[Version]:
    return [
        capability
        for capability, arch in registry.arches.items()
        if (arch.max_cuda or OLDEST_CUDA) >= OLDEST_CUDA
    ]


def _held(binary: Binary) -> dict[Target, int]:
    return dict(
        sorted(
            Counter(target for fatbin in with_content(binary.fatbins) for target in fatbin.targets).items()
        )
    )


def _heading(binary: Binary) -> Iterator[str]:
    total = len(with_content(binary.fatbins))
    empty = len(binary.fatbins) - total
    yield f"{binary.name}: {total} fatbin{'s' * (total != 1)}" + f", and {empty} without kernels" * bool(
        empty
    )
    held = (f"{target}" + f"({count})" * (count != total) for target, count in _held(binary).items())
    yield from wrap(" ".join(held), "  holds: ", " " * 9)


def _how(coverage: Coverage) -> str:
    needs = f"driver for CUDA {coverage.ptx_needs_cuda}+"
    ways = {
        "own code": coverage.own,
        "compatible code": coverage.compatible,
        f"PTX ({needs})": coverage.ptx,
        f"PTX too new (needs a {needs})": coverage.ptx_too_new,
        "built for other GPUs only" if coverage.runs else "nothing": coverage.for_others.total(),
    }
    return ", ".join(way + f" {count}" * (count != coverage.total) for way, count in ways.items() if count)


def _suffixed(coverage: Coverage) -> list[str]:
    """Features of the GPU that plain targets leave unused."""
    by_count: dict[int, list[str]] = {}
    for feature, count in coverage.unlocked.items():
        if coverage.runs and count < coverage.runs:
            by_count.setdefault(count, []).append(feature)
    return [
        f"{', '.join(features)} in only {count}" if count else f"plain target: no {', '.join(features)}"
        for count, features in by_count.items()
    ]


def _overview(coverages: Iterable[Coverage]) -> list[str]:
    rows = [("GPU", "runs", "how")]
    without = []
    for coverage in coverages:
        if coverage.runs:
            how = "; ".join([_how(coverage), *_suffixed(coverage)])
            rows.append((str(coverage.capability), f"{coverage.runs} of {coverage.total}", how))
        else:
            without.append(str(coverage.capability))
    return table(rows, "  ") + (wrap(" ".join(without), "  nothing for: ", " " * 15) if without else [])


def _details(coverages: Iterable[Coverage]) -> Iterator[str]:
    for coverage in coverages:
        yield from wrap(
            f"{coverage.runs} of {coverage.total} run: {_how(coverage)}", f"  {coverage.capability}: ", "    "
        )
        for targets, count in coverage.for_others.most_common(_MOST_TARGET_SETS) if coverage.runs else []:
            yield from wrap(" ".join(map(str, sorted(targets))), f"    {count} for only: ", "      ")
        for text in _suffixed(coverage):
            yield from wrap(f"{text}; that takes sm_{coverage.capability.digits}a", "    ", "      ")


def _failure(name: str, coverage: Coverage, registry: Registry) -> str:
    capability = coverage.capability
    lack = f"has code for {capability} in only {coverage.runs} of {coverage.total} fatbins"
    text = f"{name} {lack if coverage.runs else f'cannot run on {capability}'}: add sm_{capability.digits}"
    if coverage.unlocked:
        text += f" (sm_{capability.digits}a for {', '.join(coverage.unlocked)})"
    if capability in registry.arches:
        text += f", with CUDA {registry.arches[capability].cuda_range}"
    return text + "; or update the driver" * bool(coverage.ptx_too_new)


def _declared_failures(findings: Findings, asked: list[Version], registry: Registry) -> Iterator[str]:
    """What only a manifest shows: the loader refuses these, whatever images there are."""
    for capability in asked:
        for library in findings.declared:
            arch = registry.arches.get(capability)
            if reason := arch and library.needs.unmet_by(registry.compatibility().facts(capability)):
                yield f"{library.module} is not for {capability}: that GPU {reason}"
            elif library.file is None:
                yield f"{library.module} was not built: add {capability} to the list of GPUs"


def _notes(findings: Findings) -> Iterator[str]:
    for project in dict.fromkeys(findings.skipped_projects):
        yield f"{project} was built with HATCH_CUDAARCH_SKIP=1"
    for library in findings.declared:
        for capability, reason in library.omitted.items():
            yield f"{library.module} was left out for {capability}, which {reason}"


def _file_data(binary: Binary, coverages: Iterable[Coverage]) -> dict[str, Any]:
    gpus = {
        str(coverage.capability): {
            "runs": coverage.runs,
            "total": coverage.total,
            "own": coverage.own,
            "compatible": coverage.compatible,
            "ptx": coverage.ptx,
            "ptx-needs-cuda": coverage.ptx_needs_cuda and str(coverage.ptx_needs_cuda),
            "ptx-too-new": coverage.ptx_too_new,
            "nothing": coverage.for_others.total(),
            "suffixed-features": coverage.unlocked,
        }
        for coverage in coverages
    }
    return {
        "name": binary.name,
        "targets": {str(target): n for target, n in _held(binary).items()},
        "gpus": gpus,
    }
