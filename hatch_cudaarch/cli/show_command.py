from __future__ import annotations

from argparse import Namespace

from ..arches.model import Arch, Registry
from ..arches.registry import load_registry
from ..arches.request import parse_gpus
from ..errors import CudaArchError
from ..runtime import SUFFIXES, Target
from .output import Report, arch_data, table


def run(options: Namespace) -> Report:
    registry = load_registry(*options.overlays)
    capability, *others = parse_gpus(" ".join(options.gpu), registry)
    if others:
        raise CudaArchError(
            f"these are several GPUs: {', '.join(map(str, [capability, *others]))}", "show one at a time"
        )
    arch = registry.arch(capability)
    code = _running(registry, arch, is_ptx=False)
    ptx = _running(registry, arch, is_ptx=True)
    own_ptx = [name for name in ptx if name[-1] in SUFFIXES or name == f"compute_{capability.digits}"]
    later = registry.compatibility(arch.shares_code_from_cuda)
    shared = [t for t in registry.code_targets() if later.runs(t, capability) and str(t) not in code]

    rows = [
        ("generation", arch.generation),
        ("products", ", ".join(arch.products)),
        ("family", arch.family),
        ("CUDA", arch.cuda_range),
        ("renamed to", str(arch.renamed_to or "")),
        ("shared memory, block", _bytes(arch.shared_memory_per_block)),
        ("shared memory, SM", _bytes(arch.shared_memory_per_sm)),
        ("threads, SM", str(arch.threads_per_sm or "")),
        ("runs code for", " ".join(code)),
        (f"and from CUDA {arch.shares_code_from_cuda}", " ".join(map(str, shared))),
        ("runs PTX for", f"{' '.join(own_ptx)}, and plain PTX for any earlier capability"),
    ]
    features = [
        (name, _unlocked_by(arch, name), feature.description) for name, feature in registry.features.items()
    ]
    lines = [f"compute capability {capability}", *table([row for row in rows if row[1]], "  ")]
    lines += ["features", *table(features, "  ")]
    return Report({**arch_data(arch), "runs": [*code, *ptx]}, lines)


def _running(registry: Registry, arch: Arch, is_ptx: bool) -> list[str]:
    targets = (target._replace(is_ptx=is_ptx) for target in registry.code_targets())
    return [str(target) for target in targets if registry.compatibility().runs(target, arch.capability)]


def _unlocked_by(arch: Arch, feature: str) -> str:
    if arch.supports(feature, ""):
        return "yes"
    suffixes = (
        suffix for suffix in sorted(SUFFIXES) if suffix in arch.suffixes and arch.supports(feature, suffix)
    )
    return " or ".join(str(Target(False, arch.capability, suffix)) for suffix in suffixes) or "no"


def _bytes(count: int | None) -> str:
    return f"{count:,} bytes" if count else ""
