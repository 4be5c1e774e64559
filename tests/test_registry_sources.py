"""The registry against sources that know nothing of it."""

import re

import pytest
from support import cli, run, toolkit_home, write

import hatch_cudaarch as ca
from hatch_cudaarch.build.host import find_host
from hatch_cudaarch.build.probes import toolkit_limits
from hatch_cudaarch.build.toolkit import describe_toolkit
from hatch_cudaarch.inspection.coverage import cuda_for_ptx

REGISTRY = ca.load_registry()


@pytest.mark.parametrize("release", [None, "12.9", "13.5"])
def test_ptxas_agrees_on_targets_suffixes_and_features(release, monkeypatch):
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
    """
    result = cli("check", "--registry", write(tmp_path, {"wrong.toml": text}) / "wrong.toml")
    assert result.status == 1
    for line in (
        "sm_80: ptxas rejects fp8",
        "sm_80: ptxas accepts bf16",
        "sm_80a: the registry",
        "sm_75: ptxas builds",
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
    toolkit = describe_toolkit(toolkit_home("13.5") / "bin/nvcc", "test", find_host())
    assert toolkit_limits(ca.Version(99, 0), toolkit) == []


@pytest.mark.parametrize(
    ("table", "cuda"),
    [("DEVICE_REQUIREMENT", "13.0"), ("DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION", "13.2")],
)
def test_torch_agrees_on_what_runs_where(table, cuda):
    import torch

    compatibility = REGISTRY.compatibility(ca.Version.parse(cuda))
    devices = [capability for capability in REGISTRY.arches if capability.major >= 5]
    for code, runs_on in getattr(torch.cuda, table).items():
        target = ca.Target.parse(f"sm_{code}")
        if cuda == "13.0" or REGISTRY.arches[target.capability].builds_with(ca.Version.parse(cuda)):
            ours = [device for device in devices if compatibility.runs(target, device)]
            assert ours == [device for device in devices if int(device.digits) in runs_on], target


@pytest.mark.parametrize(
    ("target", "devices"),
    [
        ("sm_90a", "9.0"),
        ("compute_90a", "9.0"),
        ("sm_100f", "10.0 10.3 10.7"),
        ("sm_101f", "10.1"),
        ("sm_103f", "10.3 10.7"),
        ("sm_110f", "11.0"),
        ("compute_120f", "12.0 12.1"),
        ("sm_121f", "12.1"),
        ("compute_107", "10.7 11.0 12.0 12.1"),
    ],
)
def test_suffixed_targets_and_ptx(target, devices):
    runs = [
        str(each) for each in REGISTRY.arches if REGISTRY.compatibility().runs(ca.Target.parse(target), each)
    ]
    assert runs == devices.split()


@pytest.mark.parametrize("release", ["12.9", "13.5"])
def test_ptx_version_tells_the_toolkit(release):
    toolkit = describe_toolkit(toolkit_home(release) / "bin/nvcc", "test", find_host())
    isa = re.search(r"\.version (\S+)", toolkit.empty_ptx)[1]
    assert str(cuda_for_ptx(ca.Version.parse(isa))) == release
