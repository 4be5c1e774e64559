"""The targets of every library, for one CUDA release. Pure: it runs no tool."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..arches.choose import Chooser
from ..arches.request import Request
from ..errors import CudaArchError, raise_together
from ..runtime import Needs, Target, Version
from .config import Config
from .library import Library, Part


class PartPlan(NamedTuple):
    part: Part
    targets: tuple[Target, ...]
    omitted: Mapping[Version, str]


class LibraryPlan(NamedTuple):
    library: Library
    parts: tuple[PartPlan, ...]

    @property
    def built_parts(self) -> list[PartPlan]:
        return [part for part in self.parts if part.targets]


class Plan(NamedTuple):
    request: Request
    libraries: tuple[LibraryPlan, ...]

    @property
    def built_libraries(self) -> list[LibraryPlan]:
        return [library for library in self.libraries if library.built_parts]

    @property
    def targets(self) -> set[Target]:
        return {target for library in self.libraries for part in library.parts for target in part.targets}

    def describe(self) -> Iterator[str]:
        for library, parts in self.libraries:
            for part, targets, omitted in parts:
                label = f"  part {part.name}" if part.name else f"{library.module} ({library.binding})"
                yield f"{label}: {' '.join(map(str, targets)) or 'not built'}"
                for reason in dict.fromkeys(omitted.values()):
                    capabilities = ", ".join(str(each) for each, why in omitted.items() if why == reason)
                    yield f"    left out for {capabilities}: that GPU {reason}"


def make_plan(config: Config, request: Request, cuda: Version | None) -> Plan:
    faults: list[CudaArchError] = []

    def plan_part(library: Library, part: Part) -> PartPlan:
        subject = f"part {part.name} of {library.module}" if part.name else library.module
        outer = library.parts[0].needs if part.name else Needs()
        choice = Chooser(request, config.registry, cuda, part.needs, subject, outer).choose()
        faults.extend(choice.faults)
        return PartPlan(part, choice.targets, choice.omitted)

    libraries = tuple(
        LibraryPlan(library, tuple(plan_part(library, part) for part in library.parts))
        for library in config.libraries
    )
    raise_together(faults)
    return Plan(request, libraries)
