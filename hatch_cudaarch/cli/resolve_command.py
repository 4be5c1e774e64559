from __future__ import annotations

from argparse import Namespace

from .. import format_targets, load_registry, resolve
from .output import Report, listed


def run(options: Namespace) -> Report:
    targets = resolve(
        " ".join(options.list),
        requires=listed(options.requires),
        prefers=listed(options.prefers),
        shared_memory=options.shared_memory,
        cuda=options.cuda,
        registry=load_registry(*options.overlays),
    )
    text = format_targets(targets, options.format)
    return Report({"targets": list(map(str, targets)), "format": options.format, "text": text}, [text])
