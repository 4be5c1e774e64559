"""The header that every source gets first: its defines, and macros that ask for features."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..arches.model import Registry
from ..runtime import Target, Version
from .plan import LibraryPlan, PartPlan


def macro_header(library: LibraryPlan, part: PartPlan, registry: Registry, cuda: Version) -> str:
    lines = [
        # nvcc's last step compiles text that is preprocessed already, and must not expand it again.
        "#if defined(__CUDACC__) || !defined(__CUDA_ARCH__)",
        *(f"#define {name} {value}" for name, value in _defines(library, part).items()),
        *(line for feature in registry.features for line in _feature(feature, library, part, registry, cuda)),
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _defines(library: LibraryPlan, own: PartPlan) -> dict[str, str]:
    """A built part's defines reach the whole library, so that a dispatcher learns that it is there."""
    values: dict[str, set[str]] = {}
    for planned in library.built_parts[1:]:
        for name, value in planned.part.defines.items():
            values.setdefault(name, set()).add(value)
    agreed = {name: min(given) for name, given in values.items() if len(given) == 1}
    return {**agreed, **library.library.parts[0].defines, **own.part.defines}


def _feature(
    feature: str, library: LibraryPlan, part: PartPlan, registry: Registry, cuda: Version
) -> Iterator[str]:
    name = feature.upper().replace("-", "_")
    compatibility = registry.compatibility(cuda)
    passes = (_is_pass_of(target) for target in part.targets if compatibility.unlocks(target, feature))
    yield f"#if {_any(passes)}"
    yield f"#define CUDAARCH_HAS_{name} 1"
    yield "#else"
    yield f"#define CUDAARCH_HAS_{name} 0"
    yield "#endif"

    served = [
        capability
        for capability, arch in registry.arches.items()
        if arch.supports(feature)
        and any(
            compatibility.unlocks(compatibility.best(planned.targets, capability), feature)
            for planned in library.parts
        )
    ]
    yield f"#define CUDAARCH_BUILT_WITH_{name} {int(bool(served))}"
    tests = (f"((major) == {capability.major} && (minor) == {capability.minor})" for capability in served)
    yield f"#define CUDAARCH_RUNS_WITH_{name}(major, minor) ({_any(tests)})"


def _is_pass_of(target: Target) -> str:
    specific = (
        f"defined(__CUDA_ARCH_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM{target.capability.digits}_ALL)"
    )
    suffix = {"": "1", "f": "defined(__CUDA_ARCH_FAMILY_SPECIFIC__)", "a": specific}[target.suffix]
    return f"(defined(__CUDA_ARCH__) && __CUDA_ARCH__ == {target.capability.digits}0 && ({suffix}))"


def _any(conditions: Iterable[str]) -> str:
    return " || ".join(dict.fromkeys(conditions)) or "0"
