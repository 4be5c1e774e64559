"""The answer of `hatch-cudaarch check`: compare the registry with what a toolkit really does."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..arches.model import Registry
from ..errors import CudaArchError
from ..runtime.targets import SUFFIXES, Target, Version
from .health import check_parts, newest_compilers_in
from .process import ask
from .toolkit import HOST_CHECK_HEADER, Toolkit

_LIMITS_PROGRAM = """
#include <cuda/devices>
#include <cstdio>
int main() {
    auto traits = cuda::arch_traits<cuda::arch_id::sm_%s>();
    std::printf("shared-memory-per-block = %%zu\\n", traits.max_shared_memory_per_block_optin);
    std::printf("shared-memory-per-sm = %%zu\\n", traits.max_shared_memory_per_multiprocessor);
    std::printf("threads-per-sm = %%d\\n", traits.max_threads_per_multiprocessor);
}
"""


class CheckResult(NamedTuple):
    targets_probed: int
    disagreements: list[str]
    new_entries: list[str]
    """A TOML table for each capability that the registry lacks, and for the toolkit if it lacks that."""


def check_registry(registry: Registry, toolkit: Toolkit) -> CheckResult:
    check_parts(toolkit)
    ptx = _ptx_version(toolkit)
    compilers = newest_compilers_in(Path(str(toolkit.header(HOST_CHECK_HEADER))).read_text(encoding="utf-8"))
    accepted = _accepted_features(registry, toolkit, ptx)
    unknown = sorted({target.capability for target in accepted} - set(registry.arches))

    disagreements = [
        f"{capability}: ptxas builds it, and the registry has no entry" for capability in unknown
    ]
    disagreements += _target_disagreements(registry, toolkit.version, accepted)
    disagreements += _release_disagreements(registry, toolkit.version, ptx, compilers)
    entries = ["\n".join(_arch_entry(capability, accepted, registry, toolkit)) for capability in unknown]
    if toolkit.version not in registry.cuda.releases:
        limits = ", ".join(f"{family} = {newest}" for family, newest in compilers.items())
        entries.append(f'[cuda."{toolkit.version}"]\nptx = "{ptx}"\nnewest-compilers = {{ {limits} }}')
    return CheckResult(len(accepted), disagreements, entries)


def _ptx_version(toolkit: Toolkit) -> Version:
    if match := re.search(r"\.version ([0-9]+\.[0-9]+)", toolkit.empty_ptx):
        return Version.parse(match[1])
    raise CudaArchError(f"cannot tell which PTX version {toolkit} writes")


def _accepted_features(registry: Registry, toolkit: Toolkit, ptx: Version) -> dict[Target, set[str]]:
    """Assemble each feature's probe for each target that ptxas lists."""

    def accepts(target: Target, body: str) -> bool:
        with tempfile.NamedTemporaryFile("w", suffix=".ptx", encoding="utf-8") as file:
            file.write(
                f".version {ptx}\n.target {target}\n.address_size 64\n.entry probe() {{\n{body}\nret;\n}}\n"
            )
            file.flush()
            return toolkit.ask("ptxas", f"-arch={target}", file.name, "-o", os.devnull).ok

    def features_of(target: Target) -> set[str]:
        return {name for name, feature in registry.features.items() if accepts(target, feature.probe)}

    targets = sorted(toolkit.code_targets)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(zip(targets, threads.map(features_of, targets), strict=True))


def _target_disagreements(
    registry: Registry, cuda: Version, accepted: dict[Target, set[str]]
) -> Iterator[str]:
    expected = set(registry.code_targets(cuda))
    for target in sorted(expected - set(accepted)):
        yield f"{target}: the registry has it, and ptxas does not"
    for target, features in accepted.items():
        if not (arch := registry.arches.get(target.capability)):
            continue
        if target not in expected:
            yield f"{target}: ptxas builds it, and the registry says CUDA {cuda} cannot"
        for feature in registry.features:
            if feature in features and not arch.supports(feature, target.suffix):
                yield f"{target}: ptxas accepts {feature}, which the registry does not list"
            elif feature not in features and arch.supports(feature, target.suffix):
                yield f"{target}: ptxas rejects {feature}, which the registry lists"


def _release_disagreements(
    registry: Registry, cuda: Version, ptx: Version, compilers: dict[str, int]
) -> Iterator[str]:
    recorded = registry.cuda.release(cuda)
    if recorded.ptx and recorded.ptx != ptx:
        yield f"CUDA {cuda}: it writes PTX {ptx}, and the registry says {recorded.ptx}"
    for family, newest in recorded.newest_compilers.items():
        if (accepted := compilers.get(family)) != newest:
            yield f"CUDA {cuda}: it accepts {family} up to {accepted}, and the registry says {newest}"


def _arch_entry(
    capability: Version, accepted: dict[Target, set[str]], registry: Registry, toolkit: Toolkit
) -> Iterator[str]:
    suffixes = [suffix for suffix in SUFFIXES if Target(False, capability, suffix) in accepted]
    weakest = {
        feature: next(suffix for suffix in suffixes if feature in accepted[Target(False, capability, suffix)])
        for feature in registry.features
        if feature in accepted[Target(False, capability, suffixes[-1])]
    }
    yield f'[arch."{capability}"]'
    yield 'generation = "Unnamed"  # ptxas does not know the name.'
    if "f" in suffixes:
        yield f'family = "{capability.major}.x"'
    yield f'min-cuda = "{toolkit.version}"  # An earlier release may build it too.'
    yield f"suffixes = {json.dumps(sorted(filter(None, suffixes)))}"
    yield from hardware_limits(capability, toolkit) or [
        "# The toolkit's headers do not give its shared memory."
    ]
    yield "features = { " + ", ".join(f'{feature} = "{suffix}"' for feature, suffix in weakest.items()) + " }"


def hardware_limits(capability: Version, toolkit: Toolkit) -> list[str]:
    """Return lines of TOML from CCCL's table of architectures, or none if that lacks the capability."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "limits.cpp"), Path(folder, "limits")
        source.write_text(_LIMITS_PROGRAM % capability.digits)
        includes = (f"-I{each}" for each in toolkit.include_dirs)
        if not toolkit.host.ask("-std=c++17", *includes, source, "-o", program).ok:
            return []
        return ask([program], toolkit.host.environment).text.splitlines()
