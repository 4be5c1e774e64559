"""Choose the targets that give each requested GPU its fast path."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ..errors import CudaArchError, raise_together
from ..runtime import SUFFIXES, Needs, Target, Version
from .model import Arch, Registry
from .request import Group, Named, Request


class Choice(NamedTuple):
    targets: tuple[Target, ...]
    omitted: dict[Version, str]
    """Why each GPU of the request was left out."""
    faults: tuple[CudaArchError, ...]


def resolve_request(request: Request, needs: Needs, registry: Registry, cuda: Version | None) -> list[Target]:
    choice = Chooser(request, registry, cuda, needs).choose()
    raise_together(choice.faults)
    return list(choice.targets)


@dataclass
class Chooser:
    """The choice for one library or part. `cuda` is the toolkit's release, or None for any."""

    request: Request
    registry: Registry
    cuda: Version | None
    needs: Needs
    subject: str = "the code"
    outer: Needs = field(default_factory=Needs)
    """For a part, the needs of its library. A GPU that fails those is the library's to report."""

    def choose(self) -> Choice:
        self._faults = list(self.request.faults)
        self._omitted: dict[Version, str] = {}
        self._requires = (*self.outer.requires, *self.needs.requires)
        self._wanted = tuple(dict.fromkeys((*self._requires, *self.outer.prefers, *self.needs.prefers)))

        items = [named for item in self.request.items for named in self._expand(item)]
        by_family = {item.arch for item in items if item.code and item.suffix == "f"}
        targets = set()
        for item in items:
            # nvcc refuses sm_120 beside sm_120f, and the second runs wherever the first does.
            if item.code and (item.suffix or item.arch not in by_family):
                targets.add(Target(False, item.arch.capability, item.suffix or self._code_suffix(item.arch)))
            if item.ptx:
                suffix = item.suffix or (self._ptx_suffix(item.arch) if item.code else "")
                targets.add(Target(True, item.arch.capability, suffix))
        for item in items:
            self._check_fast_path(item, targets)
        if self._omitted and not (targets or self._faults or self.needs.optional):
            reasons = (f"{capability} {reason}" for capability, reason in self._omitted.items())
            self._fault(f"no GPU{self.request.where} can run {self.subject}", *reasons, self._fitting())
        return Choice(tuple(sorted(targets)), dict(sorted(self._omitted.items())), tuple(self._faults))

    def _fault(self, headline: str, *details: str) -> None:
        self._faults.append(CudaArchError(headline, *details))

    def _expand(self, item: Named | Group) -> Iterable[Named]:
        if isinstance(item, Group):
            return self._members(item)
        return [item] if self._buildable(item) and self._usable(item.arch, named=True) else []

    def _members(self, group: Group) -> Iterator[Named]:
        if self.cuda:
            members = [arch for arch in group.members if arch.builds_with(self.cuda)]
        else:
            members = [arch for arch in group.members if not arch.max_cuda] or list(group.members)
        if not members:
            ranges = (f"{arch.capability} needs CUDA {arch.cuda_range}" for arch in group.members)
            self._fault(
                f'CUDA {self.cuda or "of any release"} builds no GPU of "{group}"{self.request.where}',
                *ranges,
            )
        members = [arch for arch in members if self._usable(arch, named=False)]
        if group.one_for_each_major:
            members = [next(same) for _, same in groupby(members, lambda arch: arch.capability.major)]
        for arch in members:
            # One target stands for a whole major here, so it must not be the `a` one.
            stands_for_family = group.one_for_each_major and self._weakest(arch, self._wanted) == "f"
            yield Named(arch, "f" if stands_for_family else "")
        if members and not self._weakest(members[-1], self._requires):
            yield Named(members[-1], code=False, ptx=True)

    def _buildable(self, item: Named) -> bool:
        arch, cuda = item.arch, self.cuda
        if cuda is None:
            return True
        headline = f"CUDA {cuda} cannot build {arch.capability}{item.suffix}{self.request.where}"
        first = (
            max(arch.min_cuda, self.registry.suffixes[item.suffix].min_cuda) if item.suffix else arch.min_cuda
        )
        if cuda < first:
            self._fault(headline, f"it needs CUDA {first} or later")
        elif arch.max_cuda and cuda > arch.max_cuda:
            renamed = f"the same GPU is now called {arch.renamed_to}: write that" if arch.renamed_to else ""
            self._fault(headline, f"the last release that builds it is CUDA {arch.max_cuda}", renamed)
        else:
            return True
        return False

    def _usable(self, arch: Arch, named: bool) -> bool:
        if self.outer.unmet_by(arch):
            return False
        if not (reason := self.needs.unmet_by(arch)):
            return True
        if named and not self.needs.optional:
            self._fault(
                f"{self.subject} cannot run on {arch.capability}{self.request.where}: that GPU {reason}",
                self._fitting(),
                f"take {arch.capability} out of the list, or set optional = true to build for the others",
            )
        else:
            self._omitted[arch.capability] = reason
        return False

    def _fitting(self) -> str:
        fits = [arch for arch in self.registry.arches.values() if not self.needs.unmet_by(arch)]
        return (
            f"it can run on: {', '.join(str(arch.capability) for arch in fits) or 'no GPU in the registry'}"
        )

    def _weakest(self, arch: Arch, features: Iterable[str]) -> str:
        """The weakest suffix of this toolkit that unlocks all of `features` that the GPU has."""
        present = [feature for feature in features if arch.supports(feature)]
        available = [suffix for suffix in SUFFIXES if self.registry.has_suffix(arch, suffix, self.cuda)]
        enough = (
            suffix for suffix in available if all(arch.supports(feature, suffix) for feature in present)
        )
        return next(enough, available[-1])

    def _code_suffix(self, arch: Arch) -> str:
        weakest = self._weakest(arch, self._wanted)
        return "a" if weakest and self.registry.has_suffix(arch, "a", self.cuda) else weakest

    def _ptx_suffix(self, arch: Arch) -> str:
        return self._weakest(arch, self._requires)

    def _check_fast_path(self, item: Named, targets: set[Target]) -> None:
        arch = item.arch
        compatibility = self.registry.compatibility(self.cuda)
        image = compatibility.best(targets, arch.capability)
        denied = [f for f in self._wanted if arch.supports(f) and not compatibility.unlocks(image, f)]
        if item.suffix or not item.code:
            # Another image may serve the GPU, but this one is compiled too.
            denied += [f for f in self._requires if not arch.supports(f, item.suffix) and f not in denied]
        if denied:
            self._fault(
                f"{item}{self.request.where} denies {arch.capability} its {' and '.join(denied)}, "
                f"which {self.subject} uses",
                f'write "{arch.capability}" to get sm_{arch.capability.digits}{self._code_suffix(arch)}',
            )
