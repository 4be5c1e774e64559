"""How each fatbin of a binary serves a GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..arches.model import Registry
from ..binary import Fatbin
from ..runtime import Target, Version

# PTX ISA X.Y came with CUDA (X + 4).Y, but for these.
_IRREGULAR_ISAS = {
    "6.0": "9.0",
    "6.1": "9.1",
    "6.2": "9.2",
    "6.3": "10.0",
    "6.4": "10.1",
    "6.5": "10.2",
    "8.6": "12.7",
    "8.7": "12.8",
    "8.8": "12.9",
}


def cuda_for_ptx(isa: Version) -> Version:
    return Version.parse(_IRREGULAR_ISAS.get(str(isa), f"{isa.major + 4}.{isa.minor}"))


@dataclass
class Coverage:
    """Counts of fatbins, for one GPU."""

    capability: Version
    own: int = 0
    compatible: int = 0
    ptx: int = 0
    ptx_needs_cuda: Version | None = None
    ptx_too_new: int = 0
    """For the driver, where that is known."""
    for_others: Counter[frozenset[Target]] = field(default_factory=Counter)
    """Those with nothing for this GPU, by the targets that they do have."""
    unlocked: dict[str, int] = field(default_factory=dict)
    """For each feature that this GPU has only on a suffixed target, those that may use it."""

    @property
    def runs(self) -> int:
        return self.own + self.compatible + self.ptx

    @property
    def total(self) -> int:
        return self.runs + self.ptx_too_new + self.for_others.total()


def judge(
    fatbins: Iterable[Fatbin],
    capability: Version,
    registry: Registry,
    built_with: Version | None = None,
    driver: Version | None = None,
) -> Coverage:
    compatibility = registry.compatibility(built_with)
    features = [feature for feature, suffix in compatibility.facts(capability).features.items() if suffix]
    coverage = Coverage(capability, unlocked=dict.fromkeys(features, 0))
    for fatbin, count in Counter(fatbins).items():
        image = compatibility.best(fatbin.targets, capability)
        if image is None:
            coverage.for_others[fatbin.targets] += count
            continue
        if image.is_ptx and fatbin.ptx_isa:
            needed = cuda_for_ptx(fatbin.ptx_isa)
            coverage.ptx_needs_cuda = max(needed, coverage.ptx_needs_cuda or needed)
            if driver and driver < needed:
                coverage.ptx_too_new += count
                continue
            coverage.ptx += count
        elif image.capability == capability:
            coverage.own += count
        else:
            coverage.compatible += count
        for feature in features:
            coverage.unlocked[feature] += count * compatibility.unlocks(image, feature)
    return coverage


def with_content(fatbins: list[Fatbin]) -> list[Fatbin]:
    """Nothing is ever launched from an empty fatbin, so it neither covers a GPU nor fails one."""
    return [fatbin for fatbin in fatbins if not fatbin.is_empty]
