"""Hold the registry to a toolkit's own ptxas."""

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
from ..runtime import SUFFIXES, Target, Version
from .process import ask
from .toolkit import Toolkit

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
    targets: int
    disagreements: list[str]
    new_entries: list[str]
    """As TOML, for capabilities that only the toolkit knows."""


def check_registry(registry: Registry, toolkit: Toolkit) -> CheckResult:
    accepted = _accepted_features(registry, toolkit)
    expected = set(registry.code_targets(toolkit.version))
    unknown = sorted({target.capability for target in accepted} - set(registry.arches))
    disagreements = [
        f"{capability}: ptxas builds it, and the registry has no entry" for capability in unknown
    ]
    disagreements += [
        f"{target}: the registry has it, and ptxas does not" for target in sorted(expected - set(accepted))
    ]
    for target, features in accepted.items():
        if target.capability in unknown:
            continue
        if target not in expected:
            disagreements.append(
                f"{target}: ptxas builds it, and the registry says CUDA {toolkit.version} cannot"
            )
        for feature in registry.features:
            if registry.arches[target.capability].supports(feature, target.suffix) != (feature in features):
                verdict = "accepts" if feature in features else "rejects"
                disagreements.append(f"{target}: ptxas {verdict} {feature}, against the registry")
    entries = ["\n".join(_entry(capability, accepted, registry, toolkit)) for capability in unknown]
    return CheckResult(len(accepted), disagreements, entries)


def _accepted_features(registry: Registry, toolkit: Toolkit) -> dict[Target, set[str]]:
    isa = re.search(r"\.version \S+", toolkit.empty_ptx)
    if not isa:
        raise CudaArchError(f"cannot tell which PTX version {toolkit} writes")

    def accepts(target: Target, body: str) -> bool:
        with tempfile.NamedTemporaryFile("w", suffix=".ptx", encoding="utf-8") as file:
            file.write(f"{isa[0]}\n.target {target}\n.address_size 64\n.entry probe() {{\n{body}\nret;\n}}\n")
            file.flush()
            return ask([toolkit.programs["ptxas"], f"-arch={target}", file.name, "-o", os.devnull]).ok

    def features_of(target: Target) -> set[str]:
        return {name for name, feature in registry.features.items() if accepts(target, feature.probe)}

    targets = sorted(toolkit.code_targets)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(zip(targets, threads.map(features_of, targets), strict=True))


def _entry(
    capability: Version, accepted: dict[Target, set[str]], registry: Registry, toolkit: Toolkit
) -> Iterator[str]:
    suffixes = [suffix for suffix in SUFFIXES if Target(False, capability, suffix) in accepted]
    weakest = {
        feature: next(suffix for suffix in suffixes if feature in accepted[Target(False, capability, suffix)])
        for feature in registry.features
        if feature in accepted[Target(False, capability, suffixes[-1])]
    }
    yield f'[arch."{capability}"]'
    yield 'generation = "Unnamed"  # ptxas does not tell'
    if "f" in suffixes:
        yield f'family = "{capability.major}.x"'
    yield f'min-cuda = "{toolkit.version}"  # an earlier release may build it too'
    yield f"suffixes = {json.dumps(sorted(filter(None, suffixes)))}"
    yield from toolkit_limits(capability, toolkit) or [
        "# the toolkit's headers do not give its shared memory"
    ]
    yield "features = { " + ", ".join(f'{feature} = "{suffix}"' for feature, suffix in weakest.items()) + " }"


def toolkit_limits(capability: Version, toolkit: Toolkit) -> list[str]:
    """From CCCL's table of architectures, where the toolkit has one that knows the capability."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "limits.cpp"), Path(folder, "limits")
        source.write_text(_LIMITS_PROGRAM % capability.digits)
        includes = (f"-I{each}" for each in toolkit.include_dirs)
        if not ask([toolkit.host.path, "-std=c++17", *includes, source, "-o", program]).ok:
            return []
        return ask([program]).text.splitlines()
