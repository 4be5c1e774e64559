"""The adapter for Hatchling. Hatchling imports it for every project, so the build's modules load late."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from .errors import CudaArchError
from .settings.environment import Environment
from .shipped import PLUGIN_NAME
from .wheel.source_tree import SourceTree

if TYPE_CHECKING:
    from .settings.config import Config


class CudaArchHook(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = PLUGIN_NAME

    def dependencies(self) -> list[str]:
        if self.target_name != "wheel":
            return []
        from .planning.requirements import requirements_to_build

        return requirements_to_build(self._read_config)

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        with self._aborting_on_error():
            if self.target_name == "wheel":
                self._build(version, build_data)
            placed = SourceTree(Path(self.root)).placed()
            # Hatchling leaves reserved paths out of the archive.
            self.build_config.build_reserved_paths.update(
                map(self.build_config.get_distribution_path, placed)
            )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.target_name == "wheel":
            self._work.cleanup()

    def clean(self, versions: list[str]) -> None:
        SourceTree(Path(self.root)).clear()

    def _read_config(self) -> Config:
        from .settings.config import read_config
        from .settings.hatch_project import describe_project

        return read_config(self.config, describe_project(self.build_config.builder), Environment.current())

    def _build(self, version: str, build_data: dict[str, Any]) -> None:
        from .wheel.contents import build_contents

        config = self._read_config()
        tree = SourceTree(Path(self.root), config.project.packages)
        tree.check_room_for(config.bundled_packages)
        # If the build fails, Hatchling skips finalize(), and the folder removes itself at exit.
        self._work = tempfile.TemporaryDirectory(prefix="hatch-cudaarch-")
        contents = build_contents(config, Path(self._work.name).resolve(), self._report)

        files, forced = contents.files, build_data["force_include"]
        if version == "editable":
            files, forced = tree.place(files), build_data["force_include_editable"] or forced
        else:
            self.build_config.build_reserved_paths.update(tree.leftover_binaries(files))
        forced.update({str(path): name for name, path in files.items()})
        build_data["dependencies"] += contents.requirements
        if contents.tag:
            build_data["pure_python"] = False
            # If another hook has tied the wheel to a Python ABI already, its tag stays.
            if not build_data["infer_tag"] and ("tag" not in build_data or "-none-" in build_data["tag"]):
                build_data["tag"] = str(contents.tag)

    def _report(self, text: str) -> None:
        self.app.display_info("hatch-cudaarch: " + text.replace("\n", "\n  "))

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except CudaArchError as error:
            self.app.abort(str(error))
        except OSError as error:
            advice = "check that the folder is writable and that its disk is not full"
            self.app.abort(str(CudaArchError(str(error), advice)))


@hookimpl
def hatch_register_build_hook() -> type[CudaArchHook]:
    return CudaArchHook
