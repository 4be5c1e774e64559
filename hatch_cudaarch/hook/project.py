"""Ask Hatchling what a project ships."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder

from ..build.config import TABLE, Config, Project, read_config
from ..errors import CudaArchError
from ..tables import read_toml


def describe_project(builder: Any) -> Project:
    root, metadata = Path(builder.root), builder.metadata
    folders = {}
    # Hatchling refuses to select files where there is no package, but a top-level library needs none.
    with contextlib.suppress(ValueError):
        for file in builder.recurse_selected_project_files():
            package = Path(file.distribution_path).parent.parts
            if package and file.path.endswith(".py"):
                folders[".".join(package)] = Path(file.path).parent
    project = Project(root, metadata.core.raw_name, {}, tuple(metadata.core.dependencies))

    def main_first(package: str) -> tuple[bool, bool, int, str]:
        is_regular = (folders[package] / "__init__.py").exists()
        return (
            not is_regular,
            package.replace(".", "_").lower() != project.identifier,
            package.count("."),
            package,
        )

    return project._replace(
        packages={package: folders[package] for package in sorted(folders, key=main_first)}
    )


def project_file(place: Path) -> Path:
    return (place if place.name == "pyproject.toml" else place / "pyproject.toml").absolute()


def load_config(folder: Path, *overlays: str) -> Config:
    """The settings that a wheel build in `folder` would have."""
    root = project_file(folder).parent
    try:
        builder = WheelBuilder(str(root), config=read_toml(project_file(root)))
        table = builder.config.hook_config.get("cudaarch")
        project = describe_project(builder)
    except (ValueError, TypeError, OSError) as error:
        raise CudaArchError(f"Hatchling cannot read the project in {root}: {error}") from None
    if table is None:
        raise CudaArchError(f"{project_file(root)} does not use the hook", f"add the table [{TABLE}]")
    return read_config(table, project, *overlays)
