"""Compare the plugin's answers with those of a real driver."""

import pytest
from support import built_site, cli, default_toolkit, evaluate, gencode, project, run, write

import hatch_cudaarch as ca

pytestmark = pytest.mark.gpu

LAUNCH = """
    #include <cstdio>
    __global__ void k(int* x) { if (x) *x = 1; }
    int main() { k<<<1, 1>>>(nullptr); std::puts(cudaGetErrorName(cudaGetLastError())); }
"""
NAMES = ["80", "86", "89", "90", "90a", "100", "100f", "120", "120f", "121a"]


@pytest.mark.parametrize("target", [f"{kind}_{name}" for kind in ("sm", "compute") for name in NAMES])
def test_inspect_agrees_with_a_launch(tmp_path, target):
    toolkit = default_toolkit()
    source, program = write(tmp_path, {"k.cu": LAUNCH}) / "k.cu", tmp_path / "k"
    run(toolkit.nvcc, source, "-o", program, f"-L{toolkit.library_dirs[0]}", *gencode(target)).succeeded()
    covered = cli("inspect", program, "--gpu", ca.gpus()[0].capability).status == 0
    assert covered == (cli("inspect", program, "--gpu", "native").status == 0)
    assert run(program).out == ("cudaSuccess\n" if covered else "cudaErrorNoKernelImageForDevice\n")


def test_the_driver_torch_and_the_registry_agree():
    import torch

    for gpu in ca.gpus():
        properties = torch.cuda.get_device_properties(gpu.device)
        arch = ca.arch(gpu.capability)
        assert (gpu.name, arch.capability) == (properties.name, (properties.major, properties.minor))
        assert gpu.shared_memory_per_block == arch.shared_memory_per_block
        assert properties.max_threads_per_multi_processor == arch.threads_per_sm


def test_a_build_with_no_list_is_for_this_machine(tmp_path):
    site = built_site(project(tmp_path / "project"), None)
    assert evaluate(site, "load('_ops').answer(), gpu().name").out == f"42 {ca.gpus()[0].name}\n"
