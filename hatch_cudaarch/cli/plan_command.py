from __future__ import annotations

import codecs
import sys
from argparse import Namespace

from ..build.builder import SKIP_VARIABLE, is_skipped, select_for
from ..build.dependencies import missing_extras, wheel_requirements
from ..build.manifest import plan_entry
from ..build.nvidia_wheels import requirement
from ..errors import CudaArchError
from ..hook.project import load_config, project_file
from .output import Report


def run(options: Namespace) -> Report:
    config = load_config(options.project, *options.overlays)
    if (file := project_file(options.project)).read_bytes().startswith(codecs.BOM_UTF8):
        problem = f"{file} starts with a byte-order mark, which pip and Hatchling refuse"
        print(CudaArchError(problem, "save it as plain UTF-8 before you build"), file=sys.stderr)
    if is_skipped():
        return Report({"skipped": True}, [f"{SKIP_VARIABLE} is set: nothing would be compiled"])
    selection = select_for(config)
    request, toolkit = selection.plan.request, selection.toolkit
    extras = missing_extras(selection)
    to_build = [requirement(selection.cuda, extras)] if extras else []
    to_run = wheel_requirements(config, selection)
    data = {
        "skipped": False,
        "request": {"text": request.text, "source": request.source},
        "toolkit": {
            "version": toolkit.full_version if toolkit else str(selection.cuda),
            "root": toolkit and str(toolkit.root),
        },
        "build-requires": to_build,
        "wheel-requires": to_run,
        "libraries": list(map(plan_entry, selection.plan.libraries)),
    }
    lines = list(selection.describe())
    lines += [f"pip adds to the build: {requirement}" for requirement in to_build]
    lines += [f"the wheel requires: {requirement}" for requirement in to_run]
    return Report(data, lines)
