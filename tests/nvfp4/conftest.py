"""These tests always use the working tree's package, whatever wheel is installed."""

import os

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from support import ROOT, python, unpack, wheel_in


@pytest.fixture(scope="session")
def built_kernels(tmp_path_factory):
    """Build the working tree's kernels for this machine, and return the unpacked wheel."""
    folder = tmp_path_factory.mktemp("kernels")
    python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT / "kernels").succeeded()
    site = unpack(wheel_in(folder), folder / "site")
    # The package imports its loader on first use, and now finds the new one before any older one.
    nvfp4.__path__.insert(0, str(site / nvfp4.__name__))
    return site


@pytest.fixture
def cuda(built_kernels, monkeypatch):
    assert torch.cuda.is_available(), f"the driver has a GPU, but torch {torch.__version__} cannot use it"
    monkeypatch.setenv("PYTHONPATH", str(built_kernels), prepend=os.pathsep)
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
