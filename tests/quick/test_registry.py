import doctest
import json

import pytest
from support import ROOT, cli, python

import hatch_cudaarch as ca

FUTURE = """
[arch."13.0"]
generation = "Future"
family = "13.x"
min-cuda = "14.0"
suffixes = ["a", "f"]
features = { fp4 = "f" }
"""


@pytest.fixture
def overlay(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "overlay.toml").write_bytes(text.encode(encoding))
        return tmp_path / "overlay.toml"

    return save


def test_documented_examples():
    result = doctest.testmod(ca)
    assert result.attempted and not result.failed


def test_import_is_light():
    script = "import sys, hatch_cudaarch; print({'torch', 'hatchling', 'packaging'} & set(sys.modules))"
    assert python("-c", script).out == "set()\n"


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("sm_121a", "12.1"),
        (12.1, "12.1"),
        ((9, 0), "9.0"),
        ("RTX 5090", "12.0"),
        ("NVIDIA GB10", "12.1"),
        ("NVIDIA Thor", "11.0"),
        ("RTX PRO 5000", "12.0"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "8.9"),
        ("Quadro RTX 4000", "7.5"),
        ("NVIDIA RTX A4000", "8.6"),
        ("Orin", "8.7"),
        ("5090", "12.0"),
        ("dgx spark", "12.1"),
        ("NVIDIA GeForce RTX 4090", "8.9"),
        ("NVIDIA H100 80GB HBM3", "9.0"),
        ("A10", "8.6"),
        ("a100", "8.0"),
        ("Thor", "11.0"),
    ],
)
def test_lookup(name, capability):
    assert str(ca.arch(name).capability) == capability


@pytest.mark.parametrize("name", ["RTX", "Radeon", "12.7", ""])
def test_no_guess(name):
    with pytest.raises(ca.CudaArchError):
        ca.arch(name)


def test_a_misspelt_feature_is_not_a_no():
    with pytest.raises(ca.CudaArchError, match='"wgmma"'):
        ca.arch("9.0").supports("wgma")


@pytest.mark.parametrize(
    "text",
    [
        FUTURE,
        "format = 1\n" + FUTURE,
        "\ufeff" + FUTURE.replace("\n", "\r\n"),
        FUTURE.replace('"13.0"', "13.0").replace('"14.0"', "14.0"),
        FUTURE.replace('"14.0"', "14"),
    ],
)
def test_overlay_as_people_save_it(overlay, text):
    assert (
        cli("resolve", "13.0", "--requires", "fp4", "--cuda", "14.0", "--registry", overlay(text)).out
        == "sm_130a\n"
    )


def test_overlay_from_the_environment_or_before_the_command(overlay, monkeypatch):
    assert cli("--registry", overlay(FUTURE), "resolve", "Future").out == "sm_130 compute_130\n"
    monkeypatch.setenv("HATCH_CUDAARCH_REGISTRY", f'"{overlay(FUTURE)}"')
    assert ca.arch("13.0").generation == "Future"


def test_overlay_overrides_keys_and_keeps_the_rest(overlay):
    text = """
        [feature.warp-magic]
        description = "new"
        probe = "magic;"
        [arch."12.1"]
        shared-memory-per-block = 1024
        features = { warp-magic = "a", tma = false }
    """
    arch = ca.arch("12.1", ca.load_registry(overlay(text)))
    assert (arch.shared_memory_per_block, arch.generation) == (1024, "Blackwell")
    assert [arch.supports(name) for name in ("warp-magic", "fp4", "tma")] == [True, True, False]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("min-cuda", "min_cuda", ["min_cuda", '"min-cuda"', "overlay.toml"]),
        ('min-cuda = "14.0"', "", ["min-cuda", "missing"]),
        ('"14.0"', '"soon"', ["soon"]),
        ('"14.0"', '"14.0"\nmax-cuda = "13.0"', ["max-cuda"]),
        ('"14.0"', '"14.0"\nrenamed-to = "15.0"', ["15.0"]),
        ('"14.0"', '"14.0"\nthreads-per-sm = "many"', ["threads-per-sm"]),
        ('"14.0"', '"14.0"\nshared-memory-per-sm = 100\nshared-memory-per-block = 101376', ["bytes"]),
        ('"14.0"', '"14.0"\nplatforms = ["arm"]', ["platforms", "linux_aarch64"]),
        ('"14.0"', '"14.0"\nproduct-platforms = { X1 = ["win_arm64"] }', ['"X1"', "products"]),
        ("fp4 =", "pf4 =", ["pf4", '"fp4"']),
        ('["a", "f"]', '["a"]', ["fp4", "suffixes"]),
        ('["a", "f"]', '["a", "g"]', ['"g"']),
        ('family = "13.x"', "", ["family"]),
        ('"13.x"', '"13"', ['"13.x"']),
        ('"13.0"', '"sm_130"', ["sm_130", '[arch."12.1"]']),
        ('"13.0"', "13.10", ["13.10"]),
        ("[arch.", "[arches.", ['"arch"']),
        ("[arch.", "format = 2\n[arch.", ["format 2", "update"]),
        ('= "Future"', '=\u00a0"Future"', ["not valid TOML", "\\xa0"]),
        ('"Future"', "Future", ["not valid TOML", "line 3"]),
        ("[arch.", "#" * (1 << 20) + "\n[arch.", ["1 MiB"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_overlay(overlay, old, new, words):
    cli("list", "--registry", overlay(FUTURE.replace(old, new))).refused(*words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[cuda."13.6.1"]\nptx = "9.6"', ['[cuda."13.4"]']),
        ('[cuda."13.6"]\nptx = "new"', ["ptx", "new"]),
        ('[cuda."13.6"]\nnewest_compilers = {}', ['"newest-compilers"']),
        ('[cuda."13.6"]\nnewest-compilers = { gnu = 17 }', ["gnu", "gcc"]),
        ('[cuda."13.6"]\nnewest-compilers = { gcc = "17" }', ["gcc", "without quotes"]),
        ("[cuda-major.14]\npip-compiler = []", ["pip-folder", "missing"]),
        ('[cuda-major.14]\npip-folder = "/cu{minor}"', ["pip-folder", "{major}"]),
        ('[cuda-major.13.pip-requirements]\ncublass = "x"', ['"cublas"']),
        ('[component.cudss]\nlibraries = ["cudss"]', ["header", "missing"]),
    ],
)
def test_bad_facts_about_a_release(overlay, text, words):
    cli("list", "--registry", overlay(text)).refused(*words)


def test_an_overlay_of_format_1_still_opens():
    registry = ca.load_registry(ROOT / "tests/data/overlay-1.toml")
    assert registry.suffixes["f"].description == "family-specific"
    assert [ca.arch("9.0", registry).supports(name) for name in ("redux", "tma", "fp8")] == [
        True,
        False,
        True,
    ]
    shown = cli("show", "13.0", "--json", "--registry", ROOT / "tests/data/overlay-1.toml")
    assert json.loads(shown.out) | {"runs": None} == {
        "capability": "13.0",
        "generation": "Future",
        "family": "13.x",
        "products": ["Future 1"],
        "platforms": [],
        "product-platforms": {},
        "min-cuda": "14.1",
        "max-cuda": "14.9",
        "renamed-to": "12.1",
        "jetson": True,
        "shares-code-from-cuda": "14.2",
        "suffixes": ["a", "f"],
        "shared-memory-per-block": 1000,
        "shared-memory-per-sm": 2000,
        "threads-per-sm": 512,
        "bf16-multiplies-per-clock": None,
        "unknown-to-torch": False,
        "features": {"fp4": "f"},
        "runs": None,
    }


def test_an_overlay_may_drop_a_product_that_has_platforms(overlay):
    shown = cli("show", "9.0", "--registry", overlay('[arch."9.0"]\nproducts = ["H100"]')).succeeded()
    assert "GH200" not in shown.out and "GH200 only with" in cli("show", "9.0").out


def test_every_gpu_that_is_built_in_beside_an_arm_cpu_says_so():
    registry = ca.load_registry()
    for product in registry.products:
        cpus = {platform.cpu for platform in registry.machine_with(product).platforms}
        is_built_in = product.name.startswith(("Jetson", "GH", "GB", "DGX Spark"))
        assert is_built_in == (bool(cpus) and cpus <= {"aarch64", "armv7l"}), product.name


def test_version():
    assert python("-m", "hatch_cudaarch", "--version").out == f"hatch-cudaarch {ca.__version__}\n"
    assert f"\n## {ca.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_unreadable_overlay(overlay, tmp_path):
    cli("list", "--registry", overlay(FUTURE, "utf-16")).refused("UTF-8")
    cli("list", "--registry", tmp_path / "absent.toml").refused("absent.toml")


def test_list_filters():
    rows = json.loads(cli("list", "--feature", "tcgen05", "--cuda", "13.0", "--json").out)
    assert [row["capability"] for row in rows] == ["10.0", "10.3", "11.0"]
    assert len(cli("list").out.splitlines()) == 1 + len(ca.load_registry().arches)


def test_show():
    answer = json.loads(cli("show", "DGX", "Spark", "--json").out)
    code = [name for name in answer["runs"] if name.startswith("sm_")]
    assert code == ["sm_120", "sm_120f", "sm_121", "sm_121a", "sm_121f"]
    assert "101,376" in cli("show", "12.1").out


@pytest.mark.parametrize("command", [["list"], ["show", "8.7"], ["show", "12.0"]])
def test_fits_a_terminal(command):
    script = "import pty, sys; pty.spawn([sys.executable, '-m', 'hatch_cudaarch', *sys.argv[1:]])"
    lines = python("-c", script, *command, COLUMNS=80).out.splitlines()
    assert len(lines) > 10 and max(map(len, lines)) <= 80
