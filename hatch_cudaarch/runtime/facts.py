"""What a GPU offers, what a library needs of it, and what NVIDIA's releases get wrong on it."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Optional

from .records import NOT_A_KEY
from .targets import SUFFIXES, Version

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class ArchFacts:
    """The part of a registry entry that the loader needs, and that manifests therefore carry."""

    capability: Version = field(metadata=NOT_A_KEY)
    family: str = ""
    """Capabilities of one family, such as "12.x", share code that has the `f` suffix."""
    features: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The weakest suffix that unlocks each feature."""
    shared_memory_per_block: Optional[int] = None
    bf16_multiplies_per_clock: Optional[int] = None
    """What the tensor cores of one multiprocessor do with float32 sums, on the slowest such GPU."""
    jetson: bool = False
    """A Jetson GPU runs only its own cubins, and those run on no other GPU."""
    shares_code_from_cuda: Optional[Version] = None
    """Cubins from this CUDA release on are an exception: the Jetson runs those of its major too."""
    renamed_to: Optional[Version] = None
    """The number that later CUDA releases give to the same chip."""
    known_features: tuple[str, ...] = field(default=(), repr=False, metadata=NOT_A_KEY)
    """Every feature in the registry. With these, a misspelt name raises instead of answering False."""

    def supports(self, feature: str, suffix: str = SUFFIXES[-1]) -> bool:
        """Tell whether this GPU has `feature` or, given a `suffix`, whether such code may use it."""
        if self.known_features and feature not in self.known_features:
            choices = ", ".join(self.known_features)
            raise ValueError(f'unknown feature "{feature}"; the choices are: {choices}')
        return feature in self.features and SUFFIXES.index(suffix) >= SUFFIXES.index(self.features[feature])


@dataclass(frozen=True)
class Needs:
    """What a library, or a part of one, asks of a GPU. Each field is a setting in pyproject.toml."""

    requires: tuple[str, ...] = ()
    prefers: tuple[str, ...] = ()
    only: tuple[Version, ...] = ()
    shared_memory: Optional[int] = None
    optional: bool = False
    only_ranges: Optional[tuple[str, ...]] = None
    """The ranges in `only`, such as ">=8.0,<9.0". They also admit GPUs that the registry does not have."""

    def unmet_by(self, gpu: ArchFacts) -> Optional[str]:
        """Say why a GPU falls short, in words that can follow its name, such as "lacks fp4"."""
        if self.only and gpu.capability not in self.only and not self._has_in_a_range(gpu.capability):
            singles = (str(each) for each in self.only if not self._has_in_a_range(each))
            listed = ", ".join([*singles, *(self.only_ranges or ())])
            return f"is not among the capabilities that it is for ({listed})"
        if lacking := [feature for feature in self.requires if not gpu.supports(feature)]:
            return f"lacks {' and '.join(lacking)}"
        offered = gpu.shared_memory_per_block
        if self.shared_memory and offered is None:
            return "has no shared-memory-per-block in the registry"
        if self.shared_memory and offered and offered < self.shared_memory:
            return f"offers {offered:,} bytes of shared memory for a block, not {self.shared_memory:,}"
        return None

    def _has_in_a_range(self, capability: Version) -> bool:
        return any(is_in_range(capability, each) for each in self.only_ranges or ())


def is_in_range(capability: Version, text: str) -> bool:
    bounds = re.findall(r"([<>]=?)([0-9]{1,4}\.[0-9]{1,3})", text)
    return all(_COMPARISONS[sign](capability, Version.parse(bound)) for sign, bound in bounds)


@dataclass(frozen=True)
class Fault:
    """A `[fault.NAME]` table: a known way in which releases of a CUDA component give wrong results."""

    description: str
    component: str
    """This is "ptxas", or the name of a `[component]` table."""
    since: str
    """The first version with the fault. Versions are the component's own, such as "13.2.86" for ptxas."""
    arches: tuple[Version, ...]
    mended_in: Optional[str] = None

    def affects(self, component: str, version: str, capability: Version) -> bool:
        is_mended = self.mended_in is not None and numbers_in(version) >= numbers_in(self.mended_in)
        in_range = numbers_in(version) >= numbers_in(self.since) and not is_mended
        return component == self.component and capability in self.arches and in_range


def numbers_in(version: str) -> list[int]:
    """Return a key by which versions with any number of parts compare."""
    return [int(number) for number in re.findall(r"[0-9]{1,9}", version)]
