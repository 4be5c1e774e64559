import os

import pytest
from hypothesis import settings
from support import ROOT, run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SETTINGS = (
    "HATCH_CUDAARCH_",
    "NVCC_",
    "TORCH_CUDA_ARCH_LIST",
    "CUDAARCHS",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDACXX",
)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """No test sees the developer's settings or touches their cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(SETTINGS)]:
            patch.delenv(name)
        patch.setenv("HATCH_CUDAARCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """Variables that give a child process a stand-in driver, with GPUs of these capabilities."""
    folder = tmp_path_factory.mktemp("driver")
    run("g++", "-shared", "-fPIC", ROOT / "tests/data/driver.cpp", "-o", folder / "libcuda.so.1").succeeded()

    def variables(*capabilities, cuda=13000, shared_memory=232448):
        return {
            "LD_LIBRARY_PATH": folder,
            "TEST_GPUS": " ".join(capabilities),
            "TEST_DRIVER": cuda,
            "TEST_SHARED_MEMORY": shared_memory,
        }

    return variables
