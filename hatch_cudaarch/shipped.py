"""The plugin's name and version, and where its files are.

An installed plugin has the registry and the bundled kernels inside its package. A checkout has them
at its root.
"""

from __future__ import annotations

from pathlib import Path

VERSION = "0.7.0"
PLUGIN_NAME = "cudaarch"

PACKAGE = Path(__file__).resolve().parent
_BUNDLED = PACKAGE / "bundled"
_IS_INSTALLED = (PACKAGE / "arch_registry.toml").exists()
CHECKOUT = None if _IS_INSTALLED else PACKAGE.parent
REGISTRY = (CHECKOUT or PACKAGE) / "arch_registry.toml"


def bundled_libraries() -> dict[str, Path]:
    """Return the folder of each bundled library, by name."""
    declarations = (_BUNDLED if _IS_INSTALLED else PACKAGE.parent / "kernels").glob("*/library.toml")
    return {path.parent.name.removeprefix("cudaarch_"): path.parent for path in sorted(declarations)}


def plugin_sources() -> list[Path]:
    """Return the plugin's own Python files at any depth, without those of the bundled libraries."""
    return sorted(path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(_BUNDLED))
