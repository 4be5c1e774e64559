"""The Hatch adapter. Hatch imports it for every project, so the build's modules are imported late."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from ..errors import CudaArchError

if TYPE_CHECKING:
    from ..build.config import Config


class CudaArchHook(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = "cudaarch"

    def dependencies(self) -> list[str]:
        if self.target_name != "wheel":
            return []
        from ..build.builder import requirements_to_build

        # What pip installs next may mend a fault; if not, initialize() reports it.
        with contextlib.suppress(CudaArchError):
            return requirements_to_build(self._settings())
        return []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        from .source_tree import SourceTree

        with self._aborting_on_error():
            tree = SourceTree(Path(self.root))
            if self.target_name == "wheel":
                self._build(version, build_data)
            self.build_config.build_reserved_paths.update(
                map(self.build_config.get_distribution_path, tree.placed())
            )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.target_name == "wheel":
            self._work.cleanup()

    def clean(self, versions: list[str]) -> None:
        from .source_tree import SourceTree

        SourceTree(Path(self.root)).clear()

    def _settings(self) -> Config:
        from ..build.config import read_config
        from .project import describe_project

        return read_config(self.config, describe_project(self.build_config.builder))

    def _build(self, version: str, build_data: dict[str, Any]) -> None:
        from ..build.builder import build
        from .source_tree import SourceTree

        config = self._settings()
        tree = SourceTree(Path(self.root), config.project.packages)
        tree.check_free(config.bundled)
        # It removes itself at exit where finalize() is skipped.
        self._work = tempfile.TemporaryDirectory(prefix="hatch-cudaarch-")
        built = build(config, Path(self._work.name).resolve(), self._report)

        files, forced = built.files, build_data["force_include"]
        if version == "editable":
            files, forced = tree.place(files), build_data["force_include_editable"] or forced
        else:
            self.build_config.build_reserved_paths.update(tree.rivals(files))
        forced.update({str(path): name for name, path in files.items()})
        build_data["dependencies"] += built.requirements
        if built.tag:
            build_data["pure_python"] = False
            # Another hook may have tied the wheel to this Python already.
            if not build_data["infer_tag"] and "-none-" in build_data.get("tag", "-none-"):
                build_data["tag"] = built.tag

    def _report(self, text: str) -> None:
        self.app.display_info("hatch-cudaarch: " + text.replace("\n", "\n  "))

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except CudaArchError as error:
            self.app.abort(str(error))
        except OSError as error:
            self.app.abort(
                str(CudaArchError(str(error), "check that the folder is writable and its disk not full"))
            )


@hookimpl
def hatch_register_build_hook() -> type[CudaArchHook]:
    return CudaArchHook
