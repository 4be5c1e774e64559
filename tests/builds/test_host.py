"""Host compilers and C libraries that are missing, or newer than the toolkit."""

import json
import os
import shutil

import pytest
from support import (
    HOOK,
    build,
    built_site,
    cli,
    default_toolkit,
    evaluate,
    library,
    project,
    refused_early,
    run,
    toolkit_home,
    write,
)

SCRIPT = """#!/bin/sh
case " $* " in *" -v "*) echo "gcc version {major}.1.0" >&2 ;; esac
exec {real} -U__GNUC__ -D__GNUC__={major} "$@"
"""


@pytest.fixture
def compilers(tmp_path, monkeypatch):
    """Make the default g++ claim to be this release. No other is on PATH but those given."""
    folder, real = tmp_path / "bin", shutil.which("g++")
    folder.mkdir()
    for name in ("as", "ld", "gcc", "sh"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CXX", raising=False)

    def install(default, *beside):
        for name, major in {"g++": default, **{f"g++-{major}": major for major in beside}}.items():
            write(folder, {name: SCRIPT.format(major=major, real=real)})
            (folder / name).chmod(0o755)
        return folder

    return install


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setattr("hatch_cudaarch.toolchain.discovery.found_candidates", lambda *_: [])
    monkeypatch.setenv("CUDAARCHS", "12.1")


def test_missing_compiler(tmp_path):
    refused_early(build(project(tmp_path), PATH=tmp_path, CXX=None), "no C++ compiler", "apt install g++")
    refused_early(build(tmp_path, CXX="g++-99"), 'CXX="g++-99"')


def test_a_compiler_that_is_too_new(tmp_path, compilers):
    compilers(99)
    home = default_toolkit().root
    refused_early(build(project(tmp_path), CUDA_HOME=home), "later than 15", "CXX=g++-15")
    refused_early(build(tmp_path, CUDA_HOME=home, NVCC_CCBIN="g++"), "NVCC_CCBIN=g++-15")
    assert "pip install" not in build(tmp_path).refused("later than 16", "CXX=g++-16").text


def test_an_older_compiler_beside_the_default_is_used_unless_one_was_named(tmp_path, compilers, monkeypatch):
    folder = compilers(17, 16, 15, 14)
    monkeypatch.setenv("CUDAARCHS", "12.1")
    monkeypatch.setenv("CUDA_HOME", str(default_toolkit().root))
    assert f"compiler: gcc version 15.1.0 ({folder}/g++-15)" in cli("plan", project(tmp_path)).out
    monkeypatch.setenv("CXX", "g++")
    cli("plan", tmp_path).refused("later than 15")


@pytest.mark.parametrize(
    ("variable", "option"), [("NVCC_PREPEND_FLAGS", " -ccbin="), ("NVCC_APPEND_FLAGS", "--compiler-bindir ")]
)
def test_a_compiler_named_in_nvcc_s_flags_is_the_one_used_and_tracked(tmp_path, variable, option):
    source = 'extern "C" int value() { return VALUE; }'
    folder, compiler = project(tmp_path / "project", files={"csrc/k.cu": source}), tmp_path / "g++"
    for number in (1, 2):
        compiler.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} -DVALUE={number} "$@"\n')
        compiler.chmod(0o755)
        site = built_site(folder, **{variable: f"{option}{compiler}"})
        assert evaluate(site, "load('_ops').value()").out == f"{number}\n"


def test_a_c_compiler_s_name_will_do(tmp_path):
    source = '#include <string>\nextern "C" int width(int n) { return std::to_string(n).append("!").size(); }'
    site = built_site(project(tmp_path / "project", files={"csrc/k.cu": source}), NVCC_CCBIN="gcc", CXX=None)
    assert evaluate(site, "load('_ops').width(121)").out == "4\n"


@pytest.mark.parametrize(
    ("installed", "settings", "release"),
    [
        ((15,), "", "13.0"),
        ((16,), "", "13.4"),
        ((16, 15), "", "13.0"),
        ((17, 16), "", "13.4"),
        ((17,), f'[{HOOK}]\ncuda = ">=13.8"\n{library()}', "13.8"),
        ((17,), library('nvcc-flags = ["-allow-unsupported-compiler"]'), "13.0"),
    ],
)
def test_pip_brings_a_release_that_takes_the_compiler(
    tmp_path, compilers, no_toolkit, installed, settings, release
):
    compilers(*installed)
    answer = json.loads(cli("plan", project(tmp_path, settings), "--json").succeeded().out)
    assert answer["build-requires"] == [f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={release}.*"]


def test_pip_is_not_asked_for_a_release_that_refuses_the_compiler(tmp_path, compilers, no_toolkit):
    compilers(16)
    cli("plan", project(tmp_path, library('binding = "torch"'))).refused("CUDA 13.0", "CXX=g++-15")


def test_an_overlay_can_add_a_release_that_takes_the_compiler(tmp_path, compilers, no_toolkit):
    compilers(17)
    cli("plan", project(tmp_path)).refused("later than 16")
    write(tmp_path, {"new.toml": '[cuda."13.12"]\nnewest-compilers = { gcc = 17 }'})
    assert "]==13.12.*" in cli("plan", tmp_path, "--registry", tmp_path / "new.toml").succeeded().out


@pytest.mark.parametrize(("release", "minor", "function"), [("13.0", 42, "rsqrt"), ("12.9", 41, "sinpi")])
def test_a_glibc_that_declares_cuda_s_functions(tmp_path, release, minor, function):
    switch = "__GLIBC_USE_IEC_60559_FUNCS_EXT_C23"
    headers = {
        "features.h": f"#include_next <features.h>\n#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ {minor}",
        "bits/mathcalls.h": f"""
            #include_next <bits/mathcalls.h>
            #if !defined {switch} || {switch}
            double {function}(double) noexcept;
            #endif
        """,
    }
    source = """
        __host__ __device__ double both(double x) { return 4 * rsqrt(x) + exp10(x); }
        __global__ void kernel(double* x) { *x = both(*x) + sinpi(*x); }
        extern "C" int answer(int x) { return both(x); }
    """
    folder = project(tmp_path / "project", files={"csrc/k.cu": source})
    home = toolkit_home(release)
    variables = {"CUDA_HOME": home, "CPLUS_INCLUDE_PATH": write(tmp_path / "glibc", headers)}
    plain = run(home / "bin/nvcc", "-c", folder / "csrc/k.cu", "-o", os.devnull, **variables)
    assert "exception specification is incompatible" in plain.text
    assert evaluate(built_site(folder, **variables), "load('_ops').answer(4)").out == "10002\n"
