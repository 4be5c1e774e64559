"""What the hook makes of the kernels for each target. The last two tests need a GPU."""

import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    HOOK,
    ROOT,
    SITE,
    NeedsOtherHardware,
    built_site,
    default_toolkit,
    images,
    library,
    project,
    python,
    run,
    toolkit_home,
)

import hatch_cudaarch as ca

SOURCES = ROOT / "kernels/cudaarch_nvfp4/csrc"
ENCODE, DECODE = r"F2FP\.SATFINITE\.E2M1\.F32", r"F2FP\.F16\.E2M1"


def tool(name):
    return next(SITE.glob(f"nvidia/cu*/bin/{name}"), None) or shutil.which(name)


def instruction_counts(site):
    """For each capability, count each operation's kernels with and without the FP4 instruction."""
    for fatbin in list(site.rglob("*quantize.fatbin")):
        run(tool("cuobjdump"), "--extract-elf", "all", fatbin, cwd=site).succeeded()
    cubins = list(site.glob("*.cubin"))
    with ThreadPoolExecutor(2) as pool:
        listings = list(pool.map(lambda path: run(tool("nvdisasm"), "-c", path).succeeded().out, cubins))
    counts = {}
    for listing in listings:
        target = ca.Target.parse(re.search(r"\.target\s+(sm_\w+)", listing)[1])
        found = counts.setdefault(target.capability, Counter())
        for name, code in re.findall(r"(?s)\n\.text\.(\S+):(.*?)(?=\n\.text\.|\Z)", listing):
            operation, instruction = (
                ("dequantize", DECODE) if "10dequantizeI" in name else ("quantize", ENCODE)
            )
            found[operation, bool(re.search(instruction, code))] += 1
    return counts


def check_instructions(site, targets):
    counts = instruction_counts(site)
    assert counts.keys() == {target.capability for target in targets}
    for target in targets:
        expected = ca.arch(target.capability).supports("fp4", target.suffix)
        assert set(counts[target.capability]) == {("quantize", expected), ("dequantize", expected)}, target


def bundled_site(folder, arches, **variables):
    return built_site(project(folder / "demo", f"[{HOOK}]", {}), arches, **variables)


@pytest.fixture(scope="module")
def cuda_release():
    return default_toolkit().version


@pytest.fixture(scope="module")
def usual_targets(cuda_release):
    targets = ca.resolve("all", prefers=["fp4"], cuda=str(cuda_release))
    return [target for target in targets if not target.is_ptx]


def test_every_gpu_with_the_instruction_gets_it(tmp_path, usual_targets):
    for target in usual_targets:
        arch = ca.arch(target.capability)
        assert arch.supports("fp4", target.suffix) == arch.supports("fp4")
    check_instructions(bundled_site(tmp_path, "all"), usual_targets)


@pytest.mark.parametrize("suffix", ["", "a", "f"])
def test_the_other_targets_have_it_where_the_registry_says(tmp_path, cuda_release, usual_targets, suffix):
    """The bundled library prefers fp4 and so never gets these targets. This one prefers nothing."""
    every = ca.load_registry().code_targets(cuda_release)
    targets = [target for target in every if target.suffix == suffix and target not in usual_targets]
    files = {f"csrc/{path.name}": path.read_text() for path in SOURCES.glob("*.cu*")}
    sources = '["csrc/*quantize.cu"]'
    folder = project(tmp_path / "demo", library('binding = "device"\nprefers = []', sources=sources), files)
    check_instructions(built_site(folder, ";".join(f"{t.capability}{suffix}" for t in targets)), targets)


@pytest.mark.parametrize(("arches", "has_part"), [("9.0", True), ("12.1", False)])
def test_the_hopper_kernel_is_built_only_where_it_runs(tmp_path, arches, has_part):
    fatbins = list(bundled_site(tmp_path, arches).rglob("*hopper.fatbin"))
    assert len(fatbins) == has_part
    for fatbin in fatbins:
        usage = run(tool("cuobjdump"), "--dump-resource-usage", fatbin).succeeded().out
        shapes = re.findall(r"HopperILi(\d+)ELi\d+ELi\d+ELi(\d+)E.*\n\s*REG:(\d+)", usage)
        assert len(shapes) == usage.count("REG:") > 0
        # With fewer registers at the launch than hopper.cu counts on, setmaxnreg would wait for ever.
        for rows, per_multiprocessor, registers in (map(int, each) for each in shapes):
            assert registers == 65536 // ((2 * rows + 128) * per_multiprocessor) // 8 * 8
        listing = (
            run(tool("cuobjdump"), "-sass", fatbin, NVDISASM_PATH=tool("nvdisasm").parent).succeeded().out
        )
        # Where ptxas cannot keep a wgmma in flight, it silently makes each one a group of its own.
        assert listing.count("HGMMA") == 4 * len(re.findall(r"HGMMA.*gsb0", listing)) == 8 * len(shapes)


def test_the_oldest_and_newest_targets_of_cuda_12(tmp_path):
    home = toolkit_home("12.9")
    oldest, *_, newest = ca.load_registry().code_targets(ca.Version(12, 9))
    arches = f"{oldest.capability};{newest.capability}"
    site = bundled_site(tmp_path, arches, CUDA_HOME=home)
    held = {each for fatbin in site.rglob("*.fatbin") for each in images(fatbin)}
    assert held == {ca.format_targets(ca.resolve(arches, prefers=["fp4"]))}


ORDER_PROBE = """
#include <cuda_fp4.h>
#include "e2m1.cuh"
extern "C" __global__ void ours(float a, float b, float c, float d, float e, float f, float g, float h,
                                int* out) {
  const float v[8] = {a, b, c, d, e, f, g, h};
  *out = nvfp4::encode_e2m1(v);
}
extern "C" __global__ void nvidia(float a, float b, short* out) {
  *out = __nv_cvt_float2_to_fp4x2({a, b}, __NV_E2M1, cudaRoundNearest);
}
extern "C" __global__ void back(unsigned word, float* out) {
  float v[8];
  nvfp4::decode_e2m1(word, v);
  for (int i = 0; i < 8; ++i) out[i] = v[i];
}
"""


def test_hardware_operands_are_in_nvidias_order(tmp_path):
    """Trace values through the PTX by the manual's rules. Tracing cuda_fp4.h too validates the tracer.

    cvt keeps its first source, or its upper nibble, on top. A {vector} starts from the low end.
    """
    (tmp_path / "probe.cu").write_text(ORDER_PROBE)
    target = ca.resolve("blackwell", requires=["fp4"], cuda=str(default_toolkit().version))[0]
    flags = ["-ptx", f"-arch=compute_{target.digits}", "-DCUDAARCH_HAS_FP4=1", "-std=c++17", "-I", SOURCES]
    run(default_toolkit().nvcc, *flags, "probe.cu", cwd=tmp_path).succeeded()
    kernels = dict(re.findall(r"(?s)\.entry (\w+)\((.*?)\n\tret;", (tmp_path / "probe.ptx").read_text()))

    def stored(kernel):
        """The elements that the kernel stores, from the lowest bits and addresses up."""
        held, out = {}, {}
        for operation, operands in re.findall(
            r"\b((?:ld|cvt|mov|and|st)\.[\w.]+)\s+([^;]+);", kernels[kernel]
        ):
            target, *sources = re.findall(r"[%\w$+]+", operands)
            if operation.startswith("ld.param"):
                held[target] = list(range(8)) if kernel == "back" else [int(sources[0][-1])]
            elif operation.startswith("st."):
                out[int(target.partition("+")[2] or 0)] = held[sources[0]]
            elif operands.startswith("{"):
                *pieces, whole = target, *sources
                size = len(held[whole]) // len(pieces)
                held |= {piece: held[whole][i * size : (i + 1) * size] for i, piece in enumerate(pieces)}
            elif operation == "cvt.u16.u32":
                held[target] = held[sources[0]][:1]
            else:
                order = sources if "{" in operands else sources[::-1]
                held[target] = [element for source in order for element in held.get(source, [])]
        return [element for offset in sorted(out) for element in out[offset]]

    assert stored("nvidia") == [0, 1]
    assert stored("ours") == stored("back") == list(range(8))


FIRST_CALL = """
import torch
from demo import nvfp4
assert nvfp4.dequantize(nvfp4.quantize(torch.ones(16))).sum() == 16
print(bool(nvfp4.is_available()), nvfp4.is_available())
nvfp4.quantize(torch.ones(16, device="cuda"))
"""


def test_a_wheel_for_another_gpu_raises_the_loaders_error(cuda, tmp_path):
    other = "9.0" if torch.cuda.get_device_capability()[0] == 12 else "12.1"
    # A pinned toolkit builds even if its ptxas has a known fault. This code is never run.
    site = bundled_site(tmp_path, other, CUDA_HOME=default_toolkit().root)
    (held,) = ca.resolve(other, prefers=["fp4"])
    first_call, self_test = python("-c", FIRST_CALL, cwd=site), python("-m", "demo.nvfp4", cwd=site)
    assert "LoadError" in first_call.err and "Traceback" not in self_test.text
    assert first_call.out.startswith("False ") and first_call.out.removeprefix("False ") in first_call.err
    for result in (first_call, self_test):
        assert result.status == 1 and "no kernel image" not in result.text
        assert torch.cuda.get_device_name() in result.err and f"the wheel holds: {held}" in result.err


@pytest.mark.parametrize("lacking", ["bf16", "fp8"])
def test_code_for_older_gpus_is_right_too(cuda, tmp_path, cuda_release, lacking):
    """The driver compiles an older GPU's PTX for this one, so the software fallback of a feature runs."""
    arches = [arch for arch in ca.load_registry().arches.values() if arch.builds_with(cuda_release)]
    here = torch.cuda.get_device_capability()
    older = [arch for arch in arches if arch.capability < here and not arch.supports(lacking)]
    if not older:
        raise NeedsOtherHardware(f"this toolkit builds for no older GPU without {lacking}")
    site = bundled_site(tmp_path, f"{older[-1].capability.digits}-virtual")
    report = python("-m", "demo.nvfp4", cwd=site).text
    assert "ok    reference" in report and "ok    linear" in report, report
