from __future__ import annotations

from argparse import Namespace

from ..arches.registry import load_registry
from ..build import nvidia_wheels
from ..build.host import cuda_host
from ..build.probes import check_registry
from ..build.selection import explicit_candidate, found_candidates
from ..build.toolkit import describe_toolkit
from ..errors import CudaArchError
from .output import Report


def run(options: Namespace) -> Report:
    registry = load_registry(*options.overlays)
    candidate = explicit_candidate() or next(iter(found_candidates()), None)
    if candidate is None:
        command = nvidia_wheels.install_command(
            nvidia_wheels.FIRST_WITH_NVCC.major, nvidia_wheels.COMPILER_EXTRAS
        )
        raise CudaArchError("there is no CUDA toolkit to check against", f"set CUDA_HOME, or run: {command}")
    toolkit = describe_toolkit(*candidate, cuda_host())
    toolkit.check_parts()
    result = check_registry(registry, toolkit)

    # All but the entries is a comment, so that the output is an overlay as it stands.
    lines = [
        f"# {toolkit}",
        f"# probed {len(registry.features)} features on each of {result.targets} targets",
    ]
    lines += [f"# {line}" for line in result.disagreements or ["the registry and ptxas agree"]]
    if result.new_entries:
        lines += ["", "# Paste this into an overlay, and name that file in HATCH_CUDAARCH_REGISTRY:"]
        lines.append("\n\n".join(result.new_entries))
    data = {
        "toolkit": toolkit.full_version,
        "disagreements": result.disagreements,
        "entries": result.new_entries,
    }
    return Report(data, lines, not result.disagreements)
