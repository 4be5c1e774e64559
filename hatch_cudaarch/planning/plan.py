"""Choose the targets of every library for one CUDA release. This runs no tool."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..arches.choose import Chooser
from ..arches.model import Registry
from ..arches.request import Request
from ..errors import CudaArchError, raise_together
from ..runtime.facts import Needs
from ..runtime.targets import Target, Version
from ..settings.library import Library, Part
from .bindings import Binding


class PartPlan(NamedTuple):
    part: Part
    targets: tuple[Target, ...]
    omitted: Mapping[Version, str]
    """The reason for each requested GPU that is left out."""

    def describe(self, label: str) -> Iterator[str]:
        yield f"{label}: {' '.join(map(str, self.targets)) or 'not built'}"
        for reason in dict.fromkeys(self.omitted.values()):
            capabilities = ", ".join(str(each) for each, why in self.omitted.items() if why == reason)
            yield f"    left out for {capabilities}: that GPU {reason}"


class LibraryPlan(NamedTuple):
    binding: Binding
    main: PartPlan
    parts: tuple[PartPlan, ...]

    @property
    def library(self) -> Library:
        return self.binding.library

    @property
    def to_compile(self) -> list[PartPlan]:
        """The library's own sources and its parts, without those that no requested GPU can use."""
        return [each for each in (self.main, *self.parts) if each.targets]


class Plan(NamedTuple):
    request: Request
    libraries: tuple[LibraryPlan, ...]

    @property
    def built_libraries(self) -> list[LibraryPlan]:
        return [library for library in self.libraries if library.to_compile]

    @property
    def targets(self) -> set[Target]:
        return {
            target for library in self.libraries for part in library.to_compile for target in part.targets
        }

    def describe(self) -> Iterator[str]:
        for planned in self.libraries:
            yield from planned.main.describe(f"{planned.library.module} ({planned.library.binding})")
            for part in planned.parts:
                yield from part.describe(f"  part {part.part.name}")


def make_plan(
    bindings: Sequence[Binding], request: Request, registry: Registry, cuda: Version | None
) -> Plan:
    errors: list[CudaArchError] = []

    def plan_part(part: Part, subject: str, library_needs: Needs) -> PartPlan:
        choice = Chooser(request, registry, cuda, part.needs, subject, library_needs).choose()
        errors.extend(choice.errors)
        return PartPlan(part, choice.targets, choice.omitted)

    def plan_library(binding: Binding) -> LibraryPlan:
        library = binding.library
        main = plan_part(library.main, library.module, Needs())
        parts = (
            plan_part(part, f"part {part.name} of {library.module}", library.main.needs)
            for part in library.parts
        )
        return LibraryPlan(binding, main, tuple(parts))

    libraries = tuple(map(plan_library, bindings))
    raise_together(errors)
    return Plan(request, libraries)
