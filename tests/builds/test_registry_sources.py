"""Compare the registry with independent sources."""

import re

import pytest
from support import cli, run, toolkit_at, toolkit_home, write

import hatch_cudaarch as ca
from hatch_cudaarch.toolchain.probes import hardware_limits

REGISTRY = ca.load_registry()


@pytest.mark.parametrize("release", [None, "12.9", "13.5"])
def test_the_toolkit_agrees_on_targets_features_ptx_and_compilers(release, monkeypatch):
    if release:
        monkeypatch.setenv("CUDA_HOME", str(toolkit_home(release)))
    assert "agree" in cli("check").succeeded().out


@pytest.mark.parametrize("release", ["12.0", "12.8"])
def test_older_ptxas_lists_the_same_targets(release):
    listed = re.findall(r"'(sm_\w+)'", run(toolkit_home(f"ptxas-{release}") / "bin/ptxas", "--help").out)
    assert set(listed) == set(map(str, REGISTRY.code_targets(ca.Version.parse(release))))


def test_check_reports_each_kind_of_disagreement(tmp_path):
    text = """
        [arch."8.0"]
        features = { fp8 = "", bf16 = false }
        suffixes = ["a"]
        [arch."7.5"]
        max-cuda = "12.0"
        [cuda."13.0"]
        ptx = "9.9"
        newest-compilers = { clang = 7 }
    """
    result = cli("check", "--registry", write(tmp_path, {"wrong.toml": text}) / "wrong.toml")
    assert result.status == 1
    for line in (
        "sm_80: ptxas rejects fp8",
        "sm_80: ptxas accepts bf16",
        "sm_80a: the registry",
        "sm_75: ptxas builds",
        "it writes PTX 9.0, and the registry says 9.9",
        "it accepts clang up to 20, and the registry says 7",
    ):
        assert line in result.out


def test_cccl_agrees_on_shared_memory_and_threads(tmp_path):
    include = toolkit_home("13.5") / "include"
    known = re.findall(
        r"arch_traits<arch_id::sm_(\d+)>\(\) noexcept",
        (include / "cccl/cuda/__device/arch_traits.h").read_text(),
    )
    body = "".join(f"show(cuda::arch_traits<cuda::arch_id::sm_{digits}>());" for digits in known)
    source = f"""
        #include <cuda/devices>
        #include <iostream>
        void show(cuda::arch_traits_t t) {{
            std::cout << t.max_shared_memory_per_block_optin << ' ' << t.max_shared_memory_per_multiprocessor
                      << ' ' << t.max_threads_per_multiprocessor << std::endl;
        }}
        int main() {{ {body} }}
    """
    write(tmp_path, {"traits.cpp": source})
    run("g++", "-std=c++17", f"-I{include}", f"-I{include}/cccl", "traits.cpp", cwd=tmp_path).succeeded()
    arches = [ca.arch(f"sm_{digits}") for digits in known]
    ours = [f"{a.shared_memory_per_block} {a.shared_memory_per_sm} {a.threads_per_sm}" for a in arches]
    assert len(known) >= 20 and run(tmp_path / "a.out").out.splitlines() == ours


def test_limits_of_a_capability_that_cccl_does_not_know():
    assert hardware_limits(ca.Version(99, 0), toolkit_at(toolkit_home("13.5"))) == []


@pytest.mark.parametrize(
    ("table", "cuda"),
    [("DEVICE_REQUIREMENT", "13.0"), ("DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION", "13.2")],
)
def test_torch_agrees_on_what_runs_where(table, cuda):
    import torch

    devices = [capability for capability in REGISTRY.arches if capability.major >= 5]
    runs = {
        each: REGISTRY.targets_running_on(REGISTRY.arch(each), ca.Version.parse(cuda)) for each in devices
    }
    for code, runs_on in getattr(torch.cuda, table).items():
        target = ca.Target.parse(f"sm_{code}")
        if cuda == "13.0" or REGISTRY.arches[target.capability].builds_with(ca.Version.parse(cuda)):
            ours = [device for device in devices if target in runs[device]]
            assert ours == [device for device in devices if int(device.digits) in runs_on], target


def test_nvidias_bindings_agree_on_the_driver_that_each_ptx_version_needs():
    from cuda.bindings.utils import get_minimal_required_cuda_ver_from_ptx_ver as first_to_read

    # The installed bindings know no PTX that is newer than the installed toolkit.
    versions = {release.ptx for cuda, release in REGISTRY.cuda.releases.items() if cuda <= (13, 0)}
    assert len(versions) >= 26
    for ptx in versions:
        assert REGISTRY.cuda.first_to_read(ptx) == ca.Version.from_cuda_number(first_to_read(str(ptx)))
