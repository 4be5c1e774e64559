from __future__ import annotations

from argparse import Namespace

from .. import format_targets, resolve
from ..arches.registry import read_registry
from ..settings.environment import Environment
from .output import Report, listed


def run(options: Namespace, environment: Environment) -> Report:
    targets = resolve(
        " ".join(options.list),
        requires=listed(options.requires),
        prefers=listed(options.prefers),
        shared_memory=options.shared_memory,
        cuda=options.cuda,
        registry=read_registry(*environment.overlays),
    )
    text = format_targets(targets, options.format)
    return Report({"targets": list(map(str, targets)), "format": options.format, "text": text}, [text])
