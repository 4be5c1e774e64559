"""Tests use the installed wheel if there is one, and otherwise the sources, which run on the CPU only."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

SOURCES = Path(__file__).resolve().parents[2] / "kernels"
_elsewhere = [entry for entry in sys.path if Path(entry).resolve() != SOURCES]
if PathFinder.find_spec("cudaarch_nvfp4", _elsewhere):
    sys.path[:] = _elsewhere
else:
    sys.path.append(str(SOURCES))


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if not find_spec("cudaarch_nvfp4._cudaarch"):
        pytest.skip("needs the built kernels: pip install ./kernels")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
