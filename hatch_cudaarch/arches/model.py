"""The registry's contents, and questions about them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import CudaArchError, suggest
from ..runtime import SUFFIXES, ArchFacts, Compatibility, Target, Version

# The oldest release that the hook builds with.
OLDEST_CUDA = Version(12, 0)


class Feature(NamedTuple):
    description: str
    probe: str


class Suffix(NamedTuple):
    description: str
    min_cuda: Version


@dataclass(frozen=True, kw_only=True)
class Arch(ArchFacts):
    """One compute capability."""

    generation: str
    products: tuple[str, ...]
    min_cuda: Version
    max_cuda: Version | None
    suffixes: tuple[str, ...]
    shared_memory_per_sm: int | None
    threads_per_sm: int | None

    def supports(self, feature: str, suffix: str = SUFFIXES[-1]) -> bool:
        check_features([feature], self.known_features)
        return super().supports(feature, suffix)

    def builds_with(self, cuda: Version) -> bool:
        return self.min_cuda <= cuda <= (self.max_cuda or cuda)

    @property
    def cuda_range(self) -> str:
        return f"{self.min_cuda}-{self.max_cuda}" if self.max_cuda else f"{self.min_cuda}+"


@dataclass(frozen=True)
class Registry:
    arches: Mapping[Version, Arch]
    """In capability order."""
    features: Mapping[str, Feature]
    suffixes: Mapping[str, Suffix]

    def arch(self, capability: Version, where: str = "") -> Arch:
        if capability in self.arches:
            return self.arches[capability]

        def distance(known: Version) -> tuple[int, int]:
            major_gap = abs(known.major - capability.major)
            return major_gap, abs(known.minor - capability.minor)

        nearest = sorted(sorted(self.arches, key=distance)[:2])
        raise CudaArchError(
            f'unknown compute capability "{capability}"{where}',
            f"nearest in the registry: {', '.join(map(str, nearest))}",
            f'for a new GPU, add [arch."{capability}"] to an overlay: `hatch-cudaarch check` prints it',
        )

    def by_product(self, name: str) -> list[Arch]:
        """The capabilities of a product, as the registry or nvidia-smi names it, or of a part of its name."""
        asked = _words(name)
        current = [arch for arch in self.arches.values() if not arch.renamed_to]
        products = [(_words(product), arch) for arch in current for product in arch.products]
        whole = [(words, arch) for words, arch in products if _holds(asked, words)]
        longest = max((len(words) for words, _ in whole), default=0)
        found = [arch for words, arch in whole if len(words) == longest]
        return list(
            dict.fromkeys(found or (arch for words, arch in products if asked and _holds(words, asked)))
        )

    def generations(self) -> dict[str, list[Arch]]:
        """By lower-case name."""
        groups: dict[str, list[Arch]] = {}
        for arch in self.arches.values():
            groups.setdefault(arch.generation.lower(), []).append(arch)
        return groups

    def has_suffix(self, arch: Arch, suffix: str, cuda: Version | None) -> bool:
        return not suffix or (
            suffix in arch.suffixes and (cuda is None or cuda >= self.suffixes[suffix].min_cuda)
        )

    def code_targets(self, cuda: Version | None = None) -> list[Target]:
        """Every machine-code target that this CUDA release, or any, can build."""
        return [
            Target(False, arch.capability, suffix)
            for arch in self.arches.values()
            if cuda is None or arch.builds_with(cuda)
            for suffix in sorted(SUFFIXES)
            if self.has_suffix(arch, suffix, cuda)
        ]

    def compatibility(self, cuda: Version | None = None) -> Compatibility:
        return Compatibility(self.arches, cuda)


def check_features(names: Iterable[str], known: Iterable[str], where: str = "") -> None:
    choices = list(known)
    for name in names:
        if name not in choices:
            raise CudaArchError(f'unknown feature "{name}"{where}', suggest(name, choices))


def _words(name: str) -> list[str]:
    """Letters and digits apart, so that "rtx5090" is "RTX 5090" and "H200" is not "H20"."""
    return re.findall(r"[a-z]+|[0-9]+", name.lower())


def _holds(words: list[str], run: list[str]) -> bool:
    return any(words[start : start + len(run)] == run for start in range(len(words)))
