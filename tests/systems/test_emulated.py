"""The loader and the commands on Windows and on aarch64. This is one file, so that Wine starts only once."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from installers import error_of
from remedies import command_in, mend
from support import (
    HOOK,
    ROOT,
    SITE,
    build,
    cli,
    images,
    library,
    part,
    project,
    python,
    run,
    unpack,
    wheel_in,
    write,
)

LOAD = "from demo._cudaarch import load; print(list(load('_ops')))"
# An empty package stands in for the installed one, whose __init__.py imports torch.
LAUNCHES = """
import importlib.util, sys, threading
spec = importlib.util.find_spec("cudaarch_nvfp4")
assert spec.origin.startswith(sys.prefix), spec.origin
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from cudaarch_nvfp4._cudaarch import Platform
from cudaarch_nvfp4._operations.launch_plans import *
from cudaarch_nvfp4._products import choice, device, launches, plan

def launch_each(index, stream):
    plans, gpu = LaunchPlans(index), device.Device(index)
    # Every address needs more than the 32 bits that a C long has on Windows.
    a, b, c, d, e, f = (0x7F00_8000_0000 + 256 * each for each in range(6))
    weights = Matrix(4096, 4096, True, True)
    plans.quantize(FLOAT16, Matrix(2**20 + 3, 4112), False, "given")(stream, a, b, c, d, 0.1)
    plans.quantize(BFLOAT16, Matrix(128, 4096), False, "find")(stream, a, b, c, d)
    plans.quantize(FLOAT32, weights, True, "find")(stream, a, b, c, d)
    plans.dequantize(BFLOAT16, weights)(stream, a, b, c, d)
    chosen = choice.choose(gpu, plan.Product("BFloat16", 64, weights._replace(rows=256)))
    launches.prepare(gpu, chosen).launch(stream, a, b, 0, d, e, f, 0, 0)
    plans.scale_sums(FLOAT16, Matrix(128, 4096), 4090)(stream, a, b, c, d, e)

launch_each(0, 0)
thread = threading.Thread(target=launch_each, args=(1, 0x5500_8000_0001))
thread.start()
thread.join()
print(Platform.current())
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    command = ["-m", "pip", "wheel", "--no-deps", "./kernels", "-w", folder]
    python(*command, cwd=ROOT, TORCH_CUDA_ARCH_LIST="12.1").succeeded()
    return wheel_in(folder)


def test_the_main_job(kernels, tmp_path):
    assert kernels.name.endswith("-py3-none-any.whl")
    cli("inspect", kernels, "--gpu", "DGX Spark", "--strict").succeeded()
    fatbins = {path.stem: path for path in unpack(kernels, tmp_path).rglob("*.fatbin")}
    assert {each for path in fatbins.values() for each in images(path)} == {"sm_121a"}
    tools = SITE / "nvidia/cu13/bin"
    listing = run(tools / "cuobjdump", "-sass", fatbins["quantize"], NVDISASM_PATH=tools)
    assert "F2FP.SATFINITE.E2M1" in listing.succeeded().out


def test_that_wheel_makes_the_same_launches_everywhere(kernels, native, aarch64, windows, tmp_path):
    records = []
    systems = {"linux on x86_64": native, "linux on aarch64": aarch64, "windows on x86_64": windows}
    for name, system in systems.items():
        system.install("--no-compile", kernels).succeeded()
        log = tmp_path / f"{name}.jsonl"
        result = system.python("-c", LAUNCHES, cwd=tmp_path, gpus="12.1 12.1", TEST_LAUNCHES=log)
        assert result == (0, f"{name}\n", "")
        records.append([json.loads(line) for line in log.read_text().splitlines()])
    assert records[0] == records[1] == records[2]
    assert [(each["device"], each["stream"]) for each in records[0]] == [(0, 0)] * 8 + [
        (1, 0x5500_8000_0001)
    ] * 8
    assert records[0][0]["arguments"][0] == "00000080007f0000"
    assert any(each["attributes"] for each in records[0]) and any(
        each["shared_memory"] for each in records[0]
    )


@pytest.mark.parametrize(
    "command",
    [["list"], ["show", "DGX Spark", "--json"], ["resolve", "9.0+PTX;12.1", "--format", "torch"]],
    ids=lambda command: command[0],
)
def test_questions_get_the_same_answer_on_windows(windows, command):
    assert windows.cli(*command) == cli(*command).succeeded()


def test_native_on_windows(windows):
    assert windows.cli("resolve", "native", gpus="8.9 12.0").succeeded().out == "sm_89 sm_120\n"


def test_a_name_that_the_code_page_lacks(windows, tmp_path):
    overlay = write(tmp_path, {"显卡.toml": '[arch."9.0"]\nproducts = ["é 显卡"]'}) / "显卡.toml"
    assert "é \\u663e\\u5361" in windows.cli("show", "9.0", "--registry", overlay).succeeded().out
    windows.cli("inspect", overlay).refused("\\u663e\\u5361.toml is not a wheel")


def test_a_pipe_that_is_closed_on_windows(windows):
    script = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-m", "hatch_cudaarch", "list"], stdout=subprocess.PIPE)
child.stdout.close()
print(child.wait())
"""
    assert windows.python("-c", script) == (0, "141\n", "")


def test_commands_that_need_a_compiler_say_where_to_run_them(windows, tmp_path):
    windows.cli("check").refused("windows on x86_64", "WSL")
    windows.cli("plan", project(tmp_path)).refused("windows on x86_64", "WSL")
    project(tmp_path, library(sources='["csrc/kernal.cu"]'))
    windows.cli("plan", tmp_path).refused('did you mean "csrc/kernel.cu"?')


def test_an_sdist_and_a_skipped_build_on_windows(windows, tmp_path):
    files = {"csrc/a/k.cu": "", "csrc/hopper.cu": "", "include/k.h": "", "demo/_ops.cuda.so": "left over"}
    settings = f'[{HOOK}]\nbundled = ["nvfp4"]\n'
    settings += library('include-dirs = ["include"]', sources='["csrc/**/*.cu"]')
    folder = project(tmp_path / "prøject", settings + part("sources = ['csrc\\hopper.cu']"), files)
    windows.python("-m", "hatchling", "build", cwd=folder, HATCH_CUDAARCH_SKIP=1).succeeded()
    with (
        tarfile.open(folder / "dist/demo-1.0.tar.gz") as sdist,
        zipfile.ZipFile(wheel_in(folder / "dist")) as wheel,
    ):
        assert "demo-1.0/csrc/a/k.cu" in sdist.getnames() and "demo/nvfp4/_cudaarch.py" in wheel.namelist()
        assert not [name for name in (*sdist.getnames(), *wheel.namelist()) if name.endswith(".so")]


def test_doctor_on_windows(windows, tmp_path, device_wheel):
    with zipfile.ZipFile(device_wheel) as wheel:
        fatbin = wheel.read("demo/_ops.fatbins/kernel.fatbin")
    write(tmp_path, {"torch/__init__.py": "", "torch/version.py": "__version__ = '2.14.1'\ncuda = '13.0'"})
    (tmp_path / "torch/lib").mkdir()
    (tmp_path / "torch/lib/torch_cuda.dll").write_bytes(fatbin)
    text = windows.cli("doctor", PYTHONPATH=tmp_path).succeeded().out
    assert all(each in text for each in ("windows on x86_64", "Test GPU 0", "WSL", "1 of its 1 fatbins"))
    answer = json.loads(windows.cli("doctor", "--json", PYTHONPATH=tmp_path, gpus="8.9").out)
    assert [each["problem"] for each in answer["problems"]] == ["torch 2.14.1 has no code for GPU 0 (8.9)"]


@pytest.fixture(scope="module")
def device_wheel(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("device"), library('binding = "device"'))
    build(folder, "12.1").succeeded()
    return wheel_in(folder / "dist")


@pytest.fixture(scope="module")
def host_wheel(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("host"))
    build(folder, "12.1").succeeded()
    return wheel_in(folder / "dist")


@pytest.mark.parametrize(
    ("name", "platform"), [("windows", "windows on x86_64"), ("aarch64", "linux on aarch64")]
)
def test_inspect_and_the_loader_know_where_they_are(
    request, tmp_path, device_wheel, host_wheel, name, platform
):
    system = request.getfixturevalue(name)
    unpack(device_wheel, tmp_path / "device")
    answer = json.loads(system.cli("inspect", tmp_path / "device", "--gpu=native", "--json").succeeded().out)
    assert [file["name"] for file in answer["files"]] == ["demo/_ops.fatbins"]

    reason = f"it was built for linux on x86_64, and this is {platform}"
    result = system.cli("inspect", host_wheel, "--gpu=native")
    assert result.status == 1 and f"does not install on 12.1: {reason}" in result.out
    message = error_of(system.python("-c", LOAD, cwd=unpack(host_wheel, tmp_path / "host")))
    assert reason in message and ("pip" in message) != system.is_windows


def test_the_remedies_on_windows(windows, tmp_path, device_wheel):
    """Windows cannot build, so one command is for Linux. The others run in cmd.exe."""
    system = windows.in_new_environment(tmp_path / "Jo's Python & co")
    wheels = tmp_path / "wheels (1) & more"
    wheels.mkdir()
    system.install(Path(shutil.copy(device_wheel, wheels))).succeeded()

    def mend_in_cmd(message):
        assert "in PowerShell, put & in front" in message
        (script := tmp_path / "mend.bat").write_text(command_in(message))
        system.run("cmd", "/c", script, cwd=wheels).succeeded()

    next(tmp_path.rglob("kernel.fatbin")).write_bytes(b"")
    mend_in_cmd(error_of(system.python("-c", LOAD)))

    message = error_of(system.python("-c", LOAD, gpus="8.9"))
    assert "no code for this GPU" in message, message
    on_linux, _, here = message.partition("to install it, ")
    # To pip, this value of the variable means "no isolation".
    mend(on_linux, cwd=device_wheel.parents[1], PIP_NO_BUILD_ISOLATION=0, PIP_WHEEL_DIR=wheels)
    mend_in_cmd(here)
    assert system.python("-c", LOAD, gpus="8.9 12.1").succeeded().out == "['fill']\n"


def test_a_remedy_names_the_python_of_the_packages_own_environment(windows, tmp_path):
    """`uv run --with` runs a temporary environment on top of that one."""
    other = windows.in_new_environment(tmp_path / "other")
    info = {"METADATA": "Name: demo", "RECORD": "demo/x.py,,"}
    site = write(
        tmp_path / "other/Lib/site-packages", {f"demo-1.dist-info/{name}": info[name] for name in info}
    )
    script = "import pathlib, sys, hatch_cudaarch.runtime.installation as it\n"
    script += "print(it.Installation.of(pathlib.Path(sys.argv[1])).python)"
    assert windows.python("-c", script, site / "demo/x.py").out == f"{other.spelled(other.interpreter)}\n"
