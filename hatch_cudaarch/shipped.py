"""Where the plugin's data lies: inside the package in a wheel, at the root in a checkout."""

from __future__ import annotations

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
RUNTIME = PACKAGE / "runtime.py"
_FROM_WHEEL = (PACKAGE / "arch_registry.toml").exists()
REGISTRY = (PACKAGE if _FROM_WHEEL else PACKAGE.parent) / "arch_registry.toml"


def bundled_libraries() -> dict[str, Path]:
    """The folder of each bundled library, by name."""
    pattern = "hatch_cudaarch/bundled/*/library.toml" if _FROM_WHEEL else "kernels/*/library.toml"
    folders = (declaration.parent for declaration in sorted(PACKAGE.parent.glob(pattern)))
    return {folder.name.removeprefix("cudaarch_"): folder for folder in folders}
