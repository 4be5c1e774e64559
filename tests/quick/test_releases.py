"""A CUDA release is data, so an overlay can add one."""

import json

import pytest
from support import HOOK, ROOT, cli, library, project, write

import hatch_cudaarch as ca

CUDA_14 = """
    [cuda."14.0"]
    ptx = "10.3"

    [cuda-major.14]
    pip-folder = "nvidia/cuda{major}"
    pip-compiler = ["compiler", "cudart"]
    pip-requirements = { cudss = "nvidia-cudss==2.*" }

    [component.cudss]
    header = "cudss.h"
    libraries = ["cudss"]
"""


def requirements(folder, settings, overlay):
    result = cli("plan", project(folder, settings), "--json", "--registry", overlay)
    answer = json.loads(result.succeeded().out)
    return answer["build-requires"], answer["wheel-requires"]


def test_an_overlay_adds_a_major_release_and_a_component(tmp_path):
    overlay = write(tmp_path, {"new.toml": CUDA_14}) / "new.toml"
    settings = f'[{HOOK}]\narches = "9.0"\ncuda = ">=14"\n' + library('link = ["cudss"]')
    assert requirements(tmp_path, settings, overlay) == (
        ["cuda-toolkit[compiler,cudart,cudss]==14.0.*"],
        ["nvidia-cudss==2.*"],
    )
    assert ca.load_registry(overlay).cuda.first_to_read(ca.Version(10, 2)) == (14, 0)

    write(tmp_path, {"new.toml": CUDA_14.replace("==2.*", " 2")})
    cli("plan", tmp_path, "--registry", overlay).refused("cuda-major.14.pip-requirements", "nvidia-cudss 2")


def test_an_overlay_of_format_1_may_need_a_release_that_has_no_table(tmp_path):
    settings = f'[{HOOK}]\narches = "13.0"\n' + library('link = ["cublas"]')
    assert requirements(tmp_path, settings, ROOT / "tests/data/overlay-1.toml") == (
        ["cuda-toolkit[nvcc,cccl,cudart,crt,nvvm,cublas]==14.1.*"],
        ["cuda-toolkit[cublas]==14.*"],
    )


@pytest.mark.parametrize(
    ("ptx", "cuda"), [("8.5", "12.5"), ("8.6", "12.7"), ("9.5", "13.5"), ("9.8", "13.8"), ("10.0", "14.0")]
)
def test_the_driver_that_a_ptx_version_needs(ptx, cuda):
    assert str(ca.load_registry().cuda.first_to_read(ca.Version.parse(ptx))) == cuda
