"""The checks behind `python -m cudaarch_nvfp4`. Each returns whether it passed, and a line that says why."""

from .._format import Layout

FORMATS: list[tuple[bool, Layout]] = [(False, "swizzled"), (True, "linear")]
Outcome = tuple[bool, str]
