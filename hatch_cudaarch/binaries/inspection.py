"""The answer of `hatch-cudaarch inspect`: which machines a wheel, a file or a folder covers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..arches.model import Registry
from ..arches.request import parse_machines
from ..errors import CudaArchError
from ..runtime.machine import Machine
from ..runtime.targets import Target, Version
from ..runtime.verdict import Obstacle
from .coverage import Coverage, coverage_of
from .scan import Findings, scan


class InspectedFile(NamedTuple):
    name: str
    fatbins: int
    empty_fatbins: int
    """Nothing is ever launched from these, so they neither cover a GPU nor fail one."""
    targets: dict[Target, int]
    """How many fatbins hold each target."""
    coverages: list[Coverage]


class Inspection(NamedTuple):
    asked: list[Machine]
    """If no machine was asked about, the coverages are for every current GPU and nothing can fail."""
    files: list[InspectedFile]
    notes: list[str]
    failures: list[str]


def inspect(
    path: Path, gpus: Sequence[str], strict: bool, registry: Registry, progress: Callable[[int, int], None]
) -> Inspection:
    """Judge what is at `path`. A file fails if no fatbin runs or, with `strict`, if any does not."""
    if strict and not gpus:
        raise CudaArchError("--strict needs a GPU to be strict about", "add --gpu 12.1, or --gpu native")
    asked = _machines(gpus, registry)
    findings = scan(path, progress)
    files = list(_inspect_files(findings, asked or _current_machines(registry), registry))

    failing = {
        (file.name, coverage.machine): _failure(file.name, coverage, registry)
        for file in (files if asked else [])
        for coverage in file.coverages
        if coverage.runs < (coverage.total if strict else 1)
    }
    failures = [*_loader_refusals(findings, asked, set(failing)), *failing.values()]
    if not files:
        failures += [f"there is no code for {machine.capability}" for machine in asked]
    return Inspection(asked, files, list(_notes(findings, asked, registry)), failures)


def _machines(gpus: Sequence[str], registry: Registry) -> list[Machine]:
    """Keep one machine for each capability, preferring this machine, of which more is known."""
    machines: dict[Version, Machine] = {}
    for machine in (machine for text in gpus for machine in parse_machines(text, registry)):
        if machine.platform or machine.capability not in machines:
            machines[machine.capability] = machine
    return list(machines.values())


def _current_machines(registry: Registry) -> list[Machine]:
    oldest = registry.cuda.oldest_supported
    return [arch.machine for arch in registry.arches.values() if (arch.max_cuda or oldest) >= oldest]


def _inspect_files(
    findings: Findings, machines: list[Machine], registry: Registry
) -> Iterator[InspectedFile]:
    toolkits = {declared.file: declared.manifest.cuda for declared in findings.libraries}
    for binary in findings.binaries:
        if fatbins := [fatbin for fatbin in binary.fatbins if not fatbin.is_empty]:
            with_content, toolkit = binary._replace(fatbins=fatbins), toolkits.get(binary.name)
            yield InspectedFile(
                binary.name,
                len(fatbins),
                len(binary.fatbins) - len(fatbins),
                dict(sorted(Counter(target for fatbin in fatbins for target in fatbin.targets).items())),
                [coverage_of(with_content, machine, registry, toolkit) for machine in machines],
            )


def _failure(name: str, coverage: Coverage, registry: Registry) -> str:
    capability = coverage.machine.capability
    if coverage.runs:
        problem = f"{name} has code for {capability} in only {coverage.runs} of {coverage.total} fatbins"
    else:
        problem = f"{name} cannot run on {capability}"
    if Obstacle.NO_IMAGE not in coverage.obstacles:
        return f"{problem}: {'; '.join(coverage.obstacles.values())}"
    advice = f"add sm_{capability.digits}"
    if coverage.suffixed_features:
        advice += f" (sm_{capability.digits}a for {', '.join(coverage.suffixed_features)})"
    if capability in registry.arches:
        advice += f", with CUDA {registry.arches[capability].cuda_range}"
    if Obstacle.OLD_DRIVER in coverage.obstacles:
        advice += "; or update the driver"
    return f"{problem}: {advice}"


def _loader_refusals(
    findings: Findings, asked: list[Machine], failing: set[tuple[str, Machine]]
) -> Iterator[str]:
    """Ask each manifest what its loader would ask. Files in `failing` already have a fuller message."""
    for machine in asked:
        capability = machine.capability
        for manifest, library, file in findings.libraries:
            if not (refusal := manifest.refusal(library, machine)):
                continue
            if refusal.verdict.obstacle is Obstacle.UNFIT_GPU:
                yield f"{refusal.subject} is not for {capability}: {refusal.verdict.reason}"
            elif file is None:
                yield f"{library.module} was not built: add {capability} to the list of GPUs"
            elif (file, machine) not in failing:
                yield f"{refusal.subject} cannot run on {capability}: {refusal.verdict.reason}"


def _notes(findings: Findings, asked: list[Machine], registry: Registry) -> Iterator[str]:
    for project in dict.fromkeys(
        manifest.project for manifest in findings.manifests.values() if manifest.skipped
    ):
        yield f"{project} was built with HATCH_CUDAARCH_SKIP=1"
    for _, library, _ in findings.libraries:
        for capability, reason in library.omitted.items():
            yield f"{library.module} was left out for {capability}, which {reason}"
    for machine in asked:
        if machine.capability not in registry.arches:
            yield f"{machine.capability} is not in the registry, so NVIDIA's general rules were applied"
