"""No compiler flag changes what the kernels compute."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HOOK, ROOT, built_site, default_toolkit, project, python, run

import hatch_cudaarch as ca

SOURCES = ROOT / "kernels/cudaarch_nvfp4/csrc"
# The first implies --ftz=true, --prec-div=false and --prec-sqrt=false.
FAST_MATH = ["--use_fast_math", "--fmad=false", "-Xcompiler=-ffast-math"]
FEATURES = ("bf16", "fp8", "fp4", "clusters", "dependent-launch")


def instructions(source, capability, *flags):
    (target,) = ca.resolve(capability, prefers=["fp4", "wgmma"])
    arch = ca.arch(capability)
    macros = [
        f"-DCUDAARCH_HAS_{name.upper().replace('-', '_')}={arch.supports(name, target.suffix):d}"
        for name in FEATURES
    ]
    options = [f"-arch=compute_{target.digits}", "-std=c++17", "--frandom-seed=1", *macros, *flags]
    return run(default_toolkit().nvcc, "-ptx", *options, source, "-o", "-").succeeded().out.splitlines()


# Between them, these take both sides of every feature's #if. The tensor-core kernels have no code for 7.5.
@pytest.mark.parametrize(
    ("capability", "patterns"),
    [
        ("7.5", ["*.cu", "products/[agps]*.cu"]),
        ("8.0", ["products/[ft]*.cu"]),
        ("9.0", ["products/hopper.cu"]),
        ("12.1", ["*.cu", "products/[!h]*.cu"]),
    ],
)
def test_fast_math_changes_no_instruction(capability, patterns):
    for source in sorted(path for pattern in patterns for path in SOURCES.glob(pattern)):
        with ThreadPoolExecutor(2) as pool:
            builds = [pool.submit(instructions, source, capability, *flags) for flags in ([], FAST_MATH)]
        plain, fast = (build.result() for build in builds)
        assert any(".entry" in line for line in plain)
        assert [pair for pair in zip(plain, fast, strict=True) if pair[0] != pair[1]][:5] == [], source.name
        # ptxas may fuse these, as its own --fmad says, unless they have a rounding mode.
        assert not re.findall(r"\b(?:add|sub|mul|mad)\.b?f\d+", "\n".join(plain)), source.name


@pytest.mark.parametrize("flags", [" ".join(FAST_MATH), "-G --use_fast_math"])
def test_kernels_built_with_other_flags_match_the_reference(cuda, tmp_path, flags):
    folder = project(tmp_path / "demo", f"[{HOOK}]", {})
    site = built_site(folder, "native", NVCC_APPEND_FLAGS=flags)
    assert "passed" in python("-m", "demo.nvfp4", cwd=site).succeeded().out
