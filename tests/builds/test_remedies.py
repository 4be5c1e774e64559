"""Each test makes the loader print a command, runs that command, and sees the library load."""

import json
import re
import shutil
import sys

import pytest
from installers import (
    PATH_WITH_UV,
    commit_all,
    environment,
    error_of,
    execute,
    install,
    make_wheel,
    site_of,
    stand_in_torch,
)
from remedies import command_in, mend
from support import (
    HOOK,
    KERNEL,
    SITE,
    build,
    built_site,
    default_toolkit,
    library,
    pyproject,
    python,
    run,
    toolkit_home,
    unpack,
    wheel_in,
    write,
)

LOAD = "from demo._cudaarch import load; print(load('_ops').answer())"
USES_TORCH = '#include <torch/answer.h>\nextern "C" int answer() { return torch_answer(); }'
TORCH_LIBRARY = library('binding = "torch"\nlink = ["cudart"]')


@pytest.fixture(autouse=True)
def arches(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")


def demo(folder, requires, settings=None, files=None):
    files = {"demo/__init__.py": "", **(files or {"csrc/kernel.cu": KERNEL})}
    return write(
        folder / "it's a demo &",
        {"pyproject.toml": pyproject(settings or library(), requires=requires), **files},
    )


def installed(folder, source, tool="uv", **variables):
    """uv's environment has no pip, as is usual."""
    interpreter = environment(folder / "env", with_pip=tool == "pip")
    install(tool, interpreter, source, **variables).succeeded()
    return interpreter


def check_remedy(interpreter, *words, cwd="/", **variables):
    message = error_of(execute(interpreter, LOAD, **variables))
    assert all(word in message for word in words), message
    # A source folder's own package would hide the installed one.
    again = [interpreter, "-c", f"import os; os.chdir('/'); {LOAD}"]
    result = mend(message, *again, cwd=cwd, **{"CUDA_VISIBLE_DEVICES": "", **variables})
    assert result.out == "42\n", result.text


def edit_manifest(interpreter, old, new):
    replace_in(site_of(interpreter) / "demo/_cudaarch.json", old.encode(), new.encode())


def replace_in(file, old, new):
    content = file.read_bytes()
    assert old in content
    # uv links installed files to its cache.
    file.unlink()
    file.write_bytes(content.replace(old, new))


def test_gpus_without_code_all_get_it_at_once(plugin, tmp_path, machine):
    """14.0 is in no registry, so it must get PTX."""
    interpreter = installed(tmp_path, demo(tmp_path, [plugin]))
    check_remedy(interpreter, "no code for this GPU", **machine("9.0", "7.5", "14.0"))
    assert execute(interpreter, LOAD, **machine("8.0")).out == "42\n"


def test_a_gpu_that_would_stop_the_rebuild_is_not_added(plugin, tmp_path, machine):
    folder = demo(tmp_path, [plugin], library() + library('requires = ["bf16"]', "demo._other"))
    interpreter = installed(tmp_path, folder)
    message = error_of(execute(interpreter, LOAD, **machine("7.5")))
    assert "would stop at demo._other, because this GPU lacks bf16" in message and "pip" not in message
    mend(error_of(execute(interpreter, LOAD, **machine("9.0", "7.5"))))
    assert execute(interpreter, LOAD, **machine("9.0")).out == "42\n"


@pytest.mark.parametrize(("tool", "kind"), [("uv", "git"), ("uv", "sdist"), ("pip", "git")])
def test_the_installers_cache_is_passed_by(plugin, tmp_path, machine, tool, kind):
    folder = demo(tmp_path / "repository", [plugin]).replace(tmp_path / "repository/inner")
    if kind == "git":
        commit = run("git", "rev-parse", "HEAD", cwd=commit_all(folder.parent)).out.strip()
        source = (
            f"demo @ git+{folder.parent.as_uri().replace('///', '//localhost/')}@{commit}#subdirectory=inner"
        )
    else:
        python("-m", "hatchling", "build", "-t", "sdist", cwd=folder).succeeded()
        source = folder / "dist/demo-1.0.tar.gz"
    check_remedy(installed(tmp_path, source, tool), "no code for this GPU", **machine("9.0"))


def test_a_wheel_is_rebuilt_in_its_source_folder_and_installed_again_if_damaged(plugin, tmp_path, machine):
    folder = demo(tmp_path, [plugin])
    python("-m", "hatchling", "build", "-t", "wheel", cwd=folder).succeeded()
    interpreter = installed(tmp_path, wheel_in(folder / "dist"))
    package = site_of(interpreter) / "demo"
    (package / "_ops.cuda.so").unlink()
    check_remedy(interpreter, "missing or damaged")
    replace_in(package / "_ops.cuda.so", b"\x7fELF", b"junk")
    check_remedy(interpreter, "missing or damaged")
    for damage in ('"libraries', '"libraries-"'):
        edit_manifest(interpreter, '"libraries"', damage)
        check_remedy(interpreter, "cannot read")
    check_remedy(interpreter, "in the source folder of demo", cwd=folder, **machine("9.0"))


def test_an_environment_with_neither_pip_nor_uv(plugin, tmp_path, machine):
    interpreter = installed(tmp_path, demo(tmp_path, [plugin]))
    message = error_of(execute(interpreter, LOAD, **machine("9.0"), PATH="", UV=None, HATCH_UV=None))
    assert f" pip --python {interpreter} install" in command_in(message)
    assert mend(message, interpreter, "-c", LOAD, cwd="/", **machine("9.0")).out == "42\n"


def test_a_skipped_build(plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("HATCH_CUDAARCH_SKIP", "1")
    check_remedy(installed(tmp_path, demo(tmp_path, [plugin])), "holds no CUDA code")


def test_an_old_driver(plugin, tmp_path, machine):
    """The build environment has CUDA 13.0 from pip, which the hook prefers to the 12.9 on PATH."""
    path = f"{toolkit_home('12.9')}/bin:{PATH_WITH_UV}"
    folder = demo(tmp_path, [plugin, "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"])
    interpreter = installed(tmp_path, folder, PATH=path)
    check_remedy(interpreter, "needs a driver for CUDA 13.0", PATH=path, **machine("8.0", cuda=12040))


def test_an_old_driver_and_no_toolkit_for_it_stops_the_rebuild(plugin, tmp_path, machine):
    interpreter = installed(tmp_path, demo(tmp_path, [plugin]))
    message = error_of(execute(interpreter, LOAD, **machine("9.0", cuda=12040)))
    result = run("sh", "-c", command_in(message), PATH=PATH_WITH_UV, CUDA_HOME=default_toolkit().root)
    result.refused("update the driver")


@pytest.fixture(scope="module")
def uses_cxx(plugin, tmp_path_factory):
    source = """
        #include <string>
        extern "C" int answer() { return std::stoi(std::string(40, '0') + "42"); }
    """
    folder = tmp_path_factory.mktemp("cxx")
    project = demo(
        folder, [plugin], files={"csrc/a.cpp": source, "csrc/k.cu": "__global__ void k(int* a) { *a = 1; }"}
    )
    return installed(folder, project, TORCH_CUDA_ARCH_LIST="8.0")


@pytest.mark.parametrize("library_", ["GLIBC", "GLIBCXX"])
def test_a_build_against_a_newer_system(uses_cxx, library_):
    file = site_of(uses_cxx) / "demo/_ops.cuda.so"
    version = max(re.findall(rb"\0%s_[0-9.]+\0" % library_.encode(), file.read_bytes()), key=len)
    replace_in(file, version, re.sub(rb"[0-9]", b"9", version))
    check_remedy(uses_cxx, f"{library_}_9", "was built against a newer")


def test_a_symbol_that_this_system_lacks(uses_cxx):
    replace_in(site_of(uses_cxx) / "demo/_ops.cuda.so", b"\0__errno_location\0", b"\0__error_location\0")
    check_remedy(uses_cxx, "undefined symbol: __error_location")


def test_a_python_that_brings_an_older_libstdcxx(uses_cxx, tmp_path):
    """That is so under conda, where a rebuild with the system's compiler would change nothing."""
    write(tmp_path, {"old.c": "void old(void) {}", "versions": "GLIBCXX_3.4 { old; };"})
    flags = ["-shared", "-Wl,--version-script=versions,-soname,libstdc++.so.6", "-o", "libstdc++.so.6"]
    run("gcc", "old.c", *flags, cwd=tmp_path).succeeded()
    check_remedy(uses_cxx, f"{tmp_path}/libstdc++.so.6", "newer libstdc++", LD_LIBRARY_PATH=tmp_path)


def test_another_cpu(uses_cxx, machine):
    for variables in (machine("8.0"), {}):
        manifest = json.loads((site_of(uses_cxx) / "demo/_cudaarch.json").read_text())
        edit_manifest(uses_cxx, f'"{manifest["libraries"]["_ops"]["platform"]["cpu"]}"', '"s390x"')
        check_remedy(uses_cxx, "built for linux on s390x", **variables)


def test_a_requirement_that_uv_missed(plugin, tmp_path):
    name = "libnvjpeg.so.13"
    write(tmp_path, {"nvjpeg.c": "int from_nvidia(void) { return 42; }"})
    run("gcc", "-shared", "nvjpeg.c", f"-Wl,-soname,{name}", "-o", name, cwd=tmp_path).succeeded()
    files = {f"nvidia/cu13/lib/{name}": (tmp_path / name).read_bytes(), "nvidia/cu13/include/nvjpeg.h": ""}
    wheel = make_wheel(tmp_path / "index", "nvidia-nvjpeg", "13.99", files)
    source = 'extern "C" int from_nvidia();\nextern "C" int answer() { return from_nvidia(); }'
    folder = demo(
        tmp_path,
        [plugin, f"nvidia-nvjpeg @ {wheel.as_uri()}"],
        library('link = ["nvjpeg"]'),
        {"csrc/a.cpp": source},
    )
    interpreter = installed(tmp_path, folder, CUDA_HOME=default_toolkit().root)
    check_remedy(interpreter, name, UV_FIND_LINKS=wheel.parent, UV_OFFLINE=1, UV_CACHE_DIR=tmp_path / "cache")


def test_no_command_is_offered_for_a_missing_system_library(uses_cxx, tmp_path):
    site = shutil.copytree(site_of(uses_cxx), tmp_path / "site")
    replace_in(site / "demo/_ops.cuda.so", b"libstdc++.so.6", b"libabsent.so.6")
    message = error_of(execute(sys.executable, LOAD, cwd=site))
    assert "the system's package with libabsent.so" in message and "pip" not in message


@pytest.fixture(scope="module")
def torches(tmp_path_factory):
    """The snapshot lacks a symbol of the release that follows it."""
    symbols = {
        "2.14.1": "c10_release",
        "2.14.0a0+nv": "c10_snapshot",
        "2.11.0a0+nv": "c10_old",
        "2.10.0": "c10_old",
    }
    return {name: stand_in_torch(tmp_path_factory.mktemp("torch"), name, symbols[name]) for name in symbols}


def torch_demo(folder, plugin, torches):
    requires = [plugin, f"torch @ {torches['2.14.1'].as_uri()}"]
    return demo(folder, requires, TORCH_LIBRARY, {"csrc/a.cpp": USES_TORCH})


def torch_in(interpreter):
    return execute(interpreter, "import torch; print(torch.__version__)").out.strip()


@pytest.mark.parametrize(
    ("tool", "version", "words"),
    [("uv", "2.14.0a0+nv", "undefined symbol"), ("pip", "2.11.0a0+nv", "was built for torch 2.14")],
)
def test_another_torch_where_no_build_tool_is_installed(plugin, torches, tmp_path, tool, version, words):
    interpreter = installed(tmp_path, torch_demo(tmp_path, plugin, torches), tool)
    install("uv", interpreter, torches[version]).succeeded()
    check_remedy(interpreter, words)
    assert torch_in(interpreter) == version


def test_another_torch_where_pip_brought_the_toolkit(plugin, torches, tmp_path):
    interpreter = installed(tmp_path, torch_demo(tmp_path, plugin, torches), CUDA_HOME=SITE / "nvidia/cu13")
    install("uv", interpreter, torches["2.10.0"]).succeeded()
    # This is the only toolkit that the rebuild may use, and it is not there yet.
    check_remedy(interpreter, "this is torch 2.10.0", CUDA_HOME=site_of(interpreter) / "nvidia/cu13")


def test_torch_is_not_installed(plugin, torches, tmp_path):
    interpreter = installed(tmp_path, torch_demo(tmp_path, plugin, torches))
    index = {"UV_FIND_LINKS": torches["2.14.1"].parent, "UV_OFFLINE": 1, "UV_CACHE_DIR": tmp_path / "cache"}
    check_remedy(interpreter, "No module named 'torch'", **index)


def test_a_token_in_a_build_requirement_is_not_published(torches, tmp_path):
    requires = ["hatch-cudaarch @ git+https://user:secret@example.invalid/repository@main", "torch>=2"]
    folder = demo(tmp_path, requires, TORCH_LIBRARY, {"csrc/a.cpp": USES_TORCH})
    manifest = json.loads((built_with(torches["2.14.1"], folder) / "demo/_cudaarch.json").read_text())
    assert manifest["build-requirements"][:2] == ["hatchling", requires[0].replace("user:secret@", "")]
    assert "torch>=2" not in manifest["build-requirements"]


def test_a_declared_requirement_that_shuts_out_the_snapshot(torches, tmp_path):
    settings = 'dependencies = ["torch>=2.11"]\n' + TORCH_LIBRARY
    folder = demo(tmp_path, [], settings, {"csrc/a.cpp": USES_TORCH})
    site = unpack(torches["2.11.0a0+nv"], tmp_path / "site")
    build(folder, PYTHONPATH=site).refused('require just "torch"')
    replace_in(folder / "pyproject.toml", b"torch>=2.11", b"torch")
    build(folder, PYTHONPATH=site).succeeded()


def built_with(torch, folder):
    return built_site(folder, PYTHONPATH=unpack(torch, folder.parent / "torch-site"))


@pytest.mark.parametrize("tool", ["pip", "uv"])
@pytest.mark.parametrize("kind", ["kernels", "bundled", "binding"])
def test_a_snapshot_of_torch_is_not_replaced(checkout, torches, tmp_path, kind, tool):
    if kind == "binding":
        folder = demo(tmp_path, [], TORCH_LIBRARY, {"csrc/a.cpp": USES_TORCH})
        built_with(torches["2.11.0a0+nv"], folder)
    else:
        folder = demo(tmp_path, [], f"[{HOOK}]")
        source = checkout / "kernels" if kind == "kernels" else folder
        command = ["-m", "hatchling", "build", "-t", "wheel", "-d", folder / "dist"]
        python(*command, cwd=source, HATCH_CUDAARCH_SKIP=1).succeeded()
    index = ["--no-index", "--find-links", torches["2.14.1"].parent]
    expected = {"2.11.0a0+nv": "2.11.0a0+nv", **({"2.10.0": "2.14.1"} if kind == "kernels" else {})}
    for before, after in expected.items():
        interpreter = environment(tmp_path / before)
        # The index here has only torch, so the kernels' other requirements come first.
        install("uv", interpreter, torches[before], "safetensors", "tqdm").succeeded()
        install(tool, interpreter, *index, wheel_in(folder / "dist"), with_dependencies=True).succeeded()
        assert torch_in(interpreter) == after


def test_an_isolated_build_stops_before_pip_replaces_a_snapshot(plugin, torches, tmp_path):
    interpreter, folder = environment(tmp_path / "env"), torch_demo(tmp_path, plugin, torches)
    install("uv", interpreter, plugin, torches["2.11.0a0+nv"], with_dependencies=True).succeeded()
    index = ["--find-links", torches["2.14.1"].parent]
    result = install("pip", interpreter, *index, folder, with_dependencies=True)
    result.refused("snapshot, torch 2.11.0a0+nv", "--no-build-isolation")
    install("pip", interpreter, *index, "--no-build-isolation", folder, with_dependencies=True).succeeded()
    assert torch_in(interpreter) == "2.11.0a0+nv" and execute(interpreter, LOAD).out == "42\n"
