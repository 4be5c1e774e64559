"""A stale hit is the worst fault, so each test changes one input and expects the new result."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    SITE,
    build,
    copy_of_plugin,
    evaluate,
    library,
    project,
    run,
    toolkit_home,
    unpack,
    wheel_in,
    write,
)

from hatch_cudaarch.compiling.cache.store import Store

SETTINGS = 'include-dirs = ["first", "second"]'
FILES = {
    "csrc/value.cpp": '#include "value.h"\nextern "C" int value() { return VALUE; }',
    "csrc/other.c": "int other;",
    "first/unused.h": "",
    "second/value.h": """
        #if __has_include("local.h")
        #include "local.h"
        #endif
        #ifndef VALUE
        #define VALUE 1
        #endif
    """,
}
DEVICE_FILES = {"csrc/k.cu": '#if __CUDA_ARCH__ == 900\n#include "hopper.h"\n#endif\n', "csrc/hopper.h": ""}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HATCH_CUDAARCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    folder = project(tmp_path / "project", library(SETTINGS), FILES)
    assert compiled(folder) == ["other.c", "value.cpp"]
    return folder


def compiled(folder, *arguments, **variables):
    return sorted(re.findall(r"compiled csrc/(\S+)", build(folder, *arguments, **variables).succeeded().text))


def value(folder):
    site = unpack(wheel_in(folder / "dist"), folder.with_name(folder.name + "-site"))
    return int(evaluate(site, "load('_ops').value()").succeeded().out)


def test_unchanged_in_another_folder(folder, tmp_path):
    wheel = wheel_in(folder / "dist").read_bytes()
    copy = shutil.copytree(folder, tmp_path / "else/where", copy_function=shutil.copyfile)
    assert compiled(copy) == []
    assert wheel_in(copy / "dist").read_bytes() == wheel


@pytest.mark.parametrize(
    "file",
    ["second/value.h", "first/value.h", "csrc/value.h", "second/local.h"],
    ids=["edited", "hidden by an earlier folder", "hidden beside the source", "found by __has_include"],
)
def test_header(folder, file):
    write(folder, {file: "#define VALUE 2"})
    assert (compiled(folder), value(folder)) == (["value.cpp"], 2)


def test_a_header_tested_for_by_its_full_path(folder, tmp_path):
    text = f'#if __has_include("{tmp_path}/flag.h")\n#define VALUE 2\n#else\n#define VALUE 1\n#endif'
    write(folder, {"second/value.h": text})
    assert compiled(folder) and compiled(folder) == []
    write(tmp_path, {"flag.h": ""})
    assert (compiled(folder), value(folder)) == (["value.cpp"], 2)


def test_libraries_that_share_a_source_and_search_different_folders(tmp_path):
    other = library('include-dirs = ["second"]', module="demo._other", sources='["csrc/value.cpp"]')
    folder = project(tmp_path / "project", other + library(SETTINGS), FILES)
    assert compiled(folder) and compiled(folder) == []
    write(folder, {"first/value.h": "#define VALUE 2"})
    assert (compiled(folder), value(folder)) == (["value.cpp"], 2)


def test_an_edit_that_keeps_size_and_time(folder):
    header = folder / "second/value.h"
    before = header.stat()
    header.write_text(header.read_text().replace("VALUE 1", "VALUE 2"))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (compiled(folder), value(folder)) == (["value.cpp"], 2)


def test_flags_defines_and_files_that_flags_name(folder):
    for number, setting in enumerate(
        ["defines.VALUE = 2", 'cxx-flags = ["-DVALUE=3"]', 'cxx-flags = ["@flags"]'], 2
    ):
        project(folder, library(f"{SETTINGS}\n{setting}"), {"flags": "-DVALUE=4"})
        assert compiled(folder) and value(folder) == number
    write(folder, {"flags": "-DVALUE=5"})
    assert compiled(folder) and value(folder) == 5


def test_a_folder_named_in_a_flag(tmp_path):
    folder = project(tmp_path / "project", library('cxx-flags = ["-Ifirst", "-I", "second"]'), FILES)
    assert compiled(folder) and compiled(folder) == []
    write(folder, {"first/value.h": "#define VALUE 2"})
    assert (compiled(folder), value(folder)) == (["value.cpp"], 2)


def test_compiler_and_its_environment(folder, tmp_path):
    assert compiled(folder, CXXFLAGS="-DVALUE=2") and value(folder) == 2
    assert (
        compiled(folder, CPATH=write(tmp_path / "more", {"local.h": "#define VALUE 3"}))
        and value(folder) == 3
    )
    for number in (4, 5):
        write(tmp_path, {"g++": f'#!/bin/sh\nexec {shutil.which("g++")} -DVALUE={number} "$@"\n'})
        (tmp_path / "g++").chmod(0o755)
        assert compiled(folder, CXX=tmp_path / "g++") and value(folder) == number


def test_the_plugins_own_code_at_any_depth(folder, tmp_path):
    plugin = copy_of_plugin(tmp_path / "plugin")
    assert compiled(folder, PYTHONPATH=plugin) == []
    for module in ("hook.py", "toolchain/host.py", "compiling/commands/unit.py", "planning/bindings/c.py"):
        with (plugin / "hatch_cudaarch" / module).open("a") as file:
            file.write("# edited\n")
        assert compiled(folder, PYTHONPATH=plugin) == ["other.c", "value.cpp"], module


def test_a_header_that_the_hook_writes_from_the_registry(tmp_path):
    folder = project(tmp_path / "project", files=DEVICE_FILES)
    assert compiled(folder) == ["k.cu"]
    overlay = write(tmp_path, {"overlay.toml": '[cuda."13.0"]\nclashes-with-glibc = "2.30"'}) / "overlay.toml"
    assert compiled(folder, HATCH_CUDAARCH_REGISTRY=overlay) == ["k.cu"]


def test_the_clock(folder):
    write(folder, {"csrc/other.c": "const char* when = __TIME__;"})
    assert compiled(folder) == compiled(folder) == ["other.c"]


def test_device_side_inputs(tmp_path):
    folder = project(tmp_path / "project", files=DEVICE_FILES)
    assert compiled(folder, "8.0;9.0") == ["k.cu"]
    assert compiled(folder, "9.0 8.0") == []
    assert compiled(folder, "9.0") == ["k.cu"]
    assert compiled(folder, "9.0", NVCC_PREPEND_FLAGS="--use_fast_math") == ["k.cu"]
    assert compiled(folder, "9.0", CUDA_HOME=toolkit_home("13.5")) == ["k.cu"]
    write(folder, {"csrc/hopper.h": "#error only one target reads this"})
    build(folder, "8.0;9.0").refused("only one target reads this", "for sm_90")


def test_torch_moved_and_torch_changed(tmp_path):
    def torch_at(name, answer):
        root = write(tmp_path / name / "torch", {"include/answer.h": f"#define ANSWER {answer}"})
        for entry in ("version.py", "lib", "share", "utils"):
            (root / entry).symlink_to(SITE / "torch" / entry)
        return write(root, {"__init__.py": ""}).parent

    folder = project(
        tmp_path / "project",
        library('binding = "torch"'),
        {"csrc/a.cpp": "#include <answer.h>\nint a = ANSWER;"},
    )
    assert compiled(folder, PYTHONPATH=torch_at("one", 1)) == ["a.cpp"]
    assert compiled(folder, PYTHONPATH=torch_at("two", 1)) == []
    assert compiled(folder, PYTHONPATH=torch_at("three", 2)) == ["a.cpp"]


@pytest.mark.parametrize("file", ["second/value.h", "first/value.h", "csrc/value.h"])
def test_a_file_saved_during_the_compile(tmp_path, file):
    folder = project(tmp_path / "project", library(SETTINGS), FILES)
    script = f"""#!/bin/sh
        {shutil.which("g++")} "$@" || exit
        case "$*" in *value.cpp*)
            [ -e saved ] || {{ touch saved; echo '#define VALUE 2' > {file}; }}
        esac
    """
    (write(tmp_path, {"g++": script}) / "g++").chmod(0o755)
    assert compiled(folder, CXX=tmp_path / "g++") and value(folder) == 1
    assert (compiled(folder, CXX=tmp_path / "g++"), value(folder)) == (["value.cpp"], 2)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:-9] + b"X" + data[-8:], lambda data: b""]
)
def test_damaged_entries(folder, cache, damage):
    for entry in cache.glob("*/*"):
        if b"ELF" in entry.read_bytes():
            entry.write_bytes(damage(entry.read_bytes()))
    assert (compiled(folder), value(folder)) == (["other.c", "value.cpp"], 1)
    assert compiled(folder) == []


def test_concurrent_builds(tmp_path):
    folders = [project(tmp_path / f"project{n}", library(SETTINGS), FILES) for n in range(3)]
    write(folders[2], {"second/value.h": "#define VALUE 2"})
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(compiled, folders))
    for folder, expected in zip(folders, [1, 1, 2], strict=True):
        assert value(folder) == expected
        compiled(folder)
        assert value(folder) == expected


def test_a_kill_in_mid_compile(tmp_path):
    folder = project(tmp_path / "project", library(SETTINGS), {**FILES, **DEVICE_FILES})
    env = {**os.environ, "CUDAARCHS": "9.0", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=folder, env=env
    ) as process:
        while not list(tmp_path.glob("hatch-cudaarch-*/*/*.ii")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert "k.cu" in compiled(folder) and value(folder) == 1


@pytest.mark.parametrize("options", ["ro", "size=4k"])
def test_read_only_or_full_disk(tmp_path, cache, options):
    if run("unshare", "-rm", "true").status:
        pytest.skip("no mount namespaces")
    cache.mkdir()
    folder = project(tmp_path / "project", library(SETTINGS), FILES)
    script = 'mount -t tmpfs -o "$1" none "$2" && exec "$3" -m hatchling build -t wheel'
    result = run(
        "unshare",
        "-rm",
        "sh",
        "-c",
        script,
        "sh",
        options,
        cache,
        sys.executable,
        cwd=folder,
        CUDAARCHS="9.0",
    )
    assert "was not updated" in result.succeeded().text and value(folder) == 1


def test_size_limit_drops_what_was_used_longest_ago(tmp_path):
    store = Store(tmp_path / "store", limit=2500)
    for age, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(store.folder / key, (age, age))
    assert store.get("a")
    store.trim()
    assert sorted(path.name for path in store.folder.iterdir()) == ["a", "c"]
