"""The loader in a built wheel, on machines that a stand-in driver describes."""

import shutil

import pytest
from support import ROOT, built_site, evaluate, library, project

from hatch_cudaarch import shipped


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = library('prefers = ["fp4"]')
    settings += library("shared-memory = 106496\noptional = true", module="demo._big")
    settings += library('requires = ["tcgen05"]\noptional = true', module="demo._absent")
    return built_site(project(tmp_path_factory.mktemp("loader") / "project", settings), "8.0;12.1+PTX")


def error_of(result):
    assert "LoadError: " in result.err, result.text
    return result.err.rpartition("LoadError: ")[2]


@pytest.mark.parametrize("gpus", [["8.0"], ["8.9", "12.1"], ["14.0"], []])
def test_covered(site, machine, gpus):
    assert evaluate(site, "load('_ops').answer()", **machine(*gpus)).out == "42\n"


@pytest.mark.parametrize("gpu", ["9.0", "8.7", "12.0"])
def test_uncovered(site, machine, gpu):
    message = error_of(evaluate(site, "load('_ops')", **machine(gpu)))
    assert f"Test GPU 0 (capability {gpu})" in message
    assert "sm_80 sm_121a compute_121" in message
    assert f'HATCH_CUDAARCH_ARCHES="8.0;12.1+PTX;{gpu}" pip install' in message


def test_mixed_gpus(site, machine):
    variables = machine("8.0", "9.0")
    assert "GPU 1" in error_of(evaluate(site, "load('_ops')", **variables))
    assert evaluate(site, "load('_ops', device=0).answer()", **variables).out == "42\n"
    assert "no GPU 2" in error_of(evaluate(site, "load('_ops', device=2)", **variables))


def test_old_driver(site, machine):
    assert "driver for CUDA 13.0" in error_of(evaluate(site, "load('_ops')", **machine("8.0", cuda=12080)))


def test_ptx_needs_a_driver_as_new_as_the_toolkit(site, machine, tmp_path):
    copy = shutil.copytree(site, tmp_path / "site")
    manifest = copy / "demo/_cudaarch.json"
    manifest.write_text(manifest.read_text().replace('"toolkit": "13.0', '"toolkit": "13.5'))
    assert evaluate(copy, "load('_ops').answer()", **machine("12.1")).out == "42\n"
    assert "compute_121 needs a driver for CUDA 13.5" in error_of(
        evaluate(copy, "load('_ops')", **machine("14.0"))
    )


def test_needs_are_checked_even_where_the_image_would_run(site, machine):
    message = error_of(evaluate(site, "load('_big')", **machine("8.6", shared_memory=101376)))
    assert "offers 101,376 bytes" in message and "pip install" not in message


def test_a_library_that_was_left_out(site, machine):
    assert "lacks tcgen05" in error_of(evaluate(site, "load('_absent')", **machine("12.1")))
    assert ';10.0" pip install' in error_of(evaluate(site, "load('_absent')", **machine("10.0")))
    assert "was left out" in error_of(evaluate(site, "load('_absent')", **machine()))
    assert "_ops, _big" in error_of(evaluate(site, "load('ops')"))


def test_questions(site, machine):
    questions = (
        "[supports('wgmma', n) for n in range(3)], arch('12.0').shared_memory_per_block, gpu(1).capability"
    )
    assert (
        evaluate(site, questions, **machine("9.0", "12.0", "14.0")).out
        == "[True, False, False] 101376 12.0\n"
    )
    for typo in ("supports('wgma')", "arch('9.0').supports('wgma')"):
        assert "unknown feature" in evaluate(site, typo, **machine("9.0")).err


def test_importing_touches_no_gpu(site, machine):
    assert evaluate(site, "'libcuda.so' in open('/proc/self/maps').read()", **machine("9.0")).out == "False\n"


def test_a_manifest_of_format_1_still_opens(tmp_path, machine):
    """The stored file is never regenerated: every release must read it."""
    shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "demo")
    shutil.copy(shipped.RUNTIME, tmp_path / "demo/_cudaarch.py")
    assert "sm_80 sm_121a" in error_of(evaluate(tmp_path, "load('_ops')", **machine("9.0")))
