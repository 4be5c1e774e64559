from __future__ import annotations

from argparse import Namespace

from ..arches.registry import read_registry
from ..settings.environment import OVERLAY, Environment
from ..toolchain.discovery import first_toolkit
from ..toolchain.probes import check_registry
from .output import Report


def run(options: Namespace, environment: Environment) -> Report:
    registry = read_registry(*environment.overlays)
    toolkit = first_toolkit(environment, registry.cuda)
    result = check_registry(registry, toolkit)

    # Everything but the new entries is a TOML comment, so the output can be saved as an overlay.
    lines = [
        f"# {toolkit}",
        f"# probed {len(registry.features)} features on each of {result.targets_probed} targets",
    ]
    lines += [f"# {line}" for line in result.disagreements or ["the registry and the toolkit agree"]]
    if result.new_entries:
        lines += ["", f"# Paste this into an overlay, and name that file in {OVERLAY}:"]
        lines.append("\n\n".join(result.new_entries))
    data = {
        "toolkit": toolkit.full_version,
        "disagreements": result.disagreements,
        "entries": result.new_entries,
    }
    return Report(data, lines, not result.disagreements)
