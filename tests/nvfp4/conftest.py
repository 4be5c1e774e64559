"""These tests always use the working tree's package, whatever wheel is installed."""

import os
import re

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from launches import recorded
from support import ROOT, python, run, unpack, wheel_in

import hatch_cudaarch as ca

# An empty package stands in for the real one, whose __init__.py takes seconds to import torch.
WITHOUT_TORCH = """
import sys, types
sys.modules["cudaarch_nvfp4"] = types.ModuleType("cudaarch_nvfp4")
sys.modules["cudaarch_nvfp4"].__path__ = ["cudaarch_nvfp4"]
"""


def build_kernels(folder, **variables):
    command = ["-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    python(*command, cwd=ROOT / "kernels", **variables).succeeded()
    return unpack(wheel_in(folder), folder / "site")


@pytest.fixture(scope="session")
def built_kernels(tmp_path_factory):
    """Build the working tree's kernels for this machine, and return the unpacked wheel."""
    site = build_kernels(tmp_path_factory.mktemp("kernels"))
    # The package imports its loader on first use, and now finds the new one before any older one.
    nvfp4.__path__.insert(0, str(site / nvfp4.__name__))
    return site


@pytest.fixture(scope="session")
def launches_on(tmp_path_factory, machine):
    """Return a function that runs a script on a stand-in GPU, and gives its output and its launches."""
    # Through the PTX every later GPU loads this wheel, and the stand-in reports the code as that GPU's own.
    site = build_kernels(tmp_path_factory.mktemp("kernels"), TORCH_CUDA_ARCH_LIST="7.5;8.0+PTX;9.0")

    def launches_of(capability, script, **variables):
        gpu = machine(capability, shared_memory=ca.arch(capability).shared_memory_per_block)
        out, launches = recorded(WITHOUT_TORCH + script, site, {**gpu, **variables})
        names = run("c++filt", "-p", "x", *(each["symbol"] for each in launches)).out.splitlines()[1:]
        for launch, name in zip(launches, names, strict=True):
            launch["name"] = re.sub(r"nvfp4::| (?=>)", "", name)
        return out, launches

    return launches_of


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
