"""Check which kernel and grid each operation gets, with the stand-in driver in place of a GPU."""

import struct
import textwrap

import pytest
from support import ROOT, default_toolkit, run, write

PRELUDE = """
from cudaarch_nvfp4._operations.launch_plans import *
plans = LaunchPlans(0)
"""
H100, DGX_SPARK = ("9.0", 132), ("12.1", 48)
THREADS = 256


@pytest.fixture
def planned(launches_on):
    return lambda script, gpu=H100: launches_on(
        gpu[0], PRELUDE + textwrap.dedent(script), TEST_MULTIPROCESSORS=gpu[1]
    )


def outline(launches):
    return [(each["name"], each["grid"][0]) for each in launches]


def test_quantize_covers_every_block_and_all_padding(planned):
    _, launches = planned("""
        plans.quantize(BFLOAT16, Matrix(128, 4096, False, True), False, "read")(0, 1, 2, 3, 4)
        plans.quantize(FLOAT16, Matrix(129, 80, True, True), False, "given")(0, 1, 2, 3, 4, 0.5)
        plans.quantize(FLOAT32, Matrix(2**20 + 3, 4112), False, "read")(0, 1, 2, 3, 4)
        plans.quantize(BFLOAT16, Matrix(33, 144), True, "read")(0, 1, 2, 3, 4)
        plans.quantize(BFLOAT16, Matrix(0, 16, False, True), False, "find")(0, 1, 2, 3, 4)
    """)
    assert outline(launches) == [
        ("quantize<BFloat16, RowWalk<1>>", 128),
        ("quantize<Float16, RowWalk<1>>", 3 + 1),
        ("quantize<Float32, RowWalk<2>>", -(-(2**20 + 3) * 257 // (2 * THREADS))),
        ("quantize<BFloat16, ColumnWalk>", 2 * 2),
        ("quantize<BFloat16, RowWalk<1>>", 1),
    ]
    assert {tuple(each["block"]) for each in launches} == {(THREADS, 1, 1)}
    assert [b"".join(each["arguments"][-2:]) for each in launches] == [
        b"\1\0",
        b"\0\0",
        b"\1\0",
        b"\1\0",
        b"\0\1",
    ]
    assert launches[1]["arguments"][4] == struct.pack("f", 0.5)


def test_the_search_covers_every_block_and_all_padding(planned):
    _, launches = planned("""
        plans.quantize_by_search(BFLOAT16, Matrix(8192, 4096, False, True), False)(0, 1, 2, 3, 4, 0)
        plans.quantize_by_search(FLOAT16, Matrix(129, 80, False, True), False)(0, 1, 2, 3, 4, 5)
        plans.quantize_by_search(FLOAT32, Matrix(33, 144, False, True), True)(0, 1, 2, 3, 4, 5)
        plans.quantize_by_search(FLOAT32, Matrix(0, 16, False, True), False)(0, 0, 0, 0, 4, 5)
    """)
    assert outline(launches) == [
        ("quantize_by_search<BFloat16, RowWalk<1>>", 8192 * 256 // THREADS),
        ("quantize_by_search<Float16, RowWalk<1>>", 3 + 1),
        ("quantize_by_search<Float32, ColumnWalk>", 2 * 2 + 2),
    ]
    assert [each["arguments"][4] for each in launches] == [struct.pack("P", each) for each in (0, 5, 5)]
    assert [each["arguments"][-1] for each in launches] == [struct.pack("I", each) for each in (0, 1, 2)]


def test_the_layout_is_packed_as_the_kernels_declare_it(planned, tmp_path):
    _, (launch,) = planned("plans.dequantize(FLOAT32, Matrix(129, 80, True, False))(0, 1, 2, 3, 4)")
    assert outline([launch]) == [("dequantize<Float32, 2>", 6)]
    source = """
        #include <cstdio>
        #include <cstring>
        #include "layout.cuh"
        int main() {
          static nvfp4::Layout layout;
          layout.rows = 129, layout.cols = 5, layout.blocks = 645, layout.tiles_across = 2;
          layout.reciprocal = UINT64_MAX / 5, layout.hi_first = true;
          for (size_t i = 0; i < sizeof layout; ++i) std::printf("%02x", ((unsigned char*)&layout)[i]);
        }
    """
    write(tmp_path, {"main.cpp": source})
    stand_ins = [
        "-D__device__=",
        "-D__host__=",
        "-D__umul64hi(a, b)=0",
        f"-I{ROOT}/kernels/cudaarch_nvfp4/csrc",
    ]
    run(default_toolkit().host.path, *stand_ins, "main.cpp", cwd=tmp_path).succeeded()
    assert launch["arguments"][-1].hex() == run(tmp_path / "a.out").out


def test_finding_the_scale_takes_one_launch_while_the_grid_fits_the_gpu(planned):
    script = """
        for rows in (8, 128, 1024, 8192):
            plans.quantize(BFLOAT16, Matrix(rows, 4096), False, "find")(rows, 1, 2, 3, 4)
    """
    separate = [
        ("clear", 1),
        ("find_global_scale<BFloat16, 4>", 4096),
        ("quantize<BFloat16, RowWalk<2>>", 4096),
    ]
    _, launches = planned(script)
    assert outline(launches) == [
        ("quantize<BFloat16, RowWalk<1>>", 8),
        ("find_scale_and_quantize<BFloat16, RowWalk<1>>", 128),
        ("find_scale_and_quantize<BFloat16, RowWalk<4>>", 256),
        *separate,
    ]
    is_cooperative = [each["attributes"] == [struct.pack("<i4xi8x", 2, 1)] for each in launches]
    assert is_cooperative == [False, True, True, False, False, False]
    _, launches = planned(script, DGX_SPARK)
    assert [each["stream"] for each in launches] == [8, 128, 1024, 1024, 1024, 8192, 8192, 8192]


def test_no_grid_cooperates_in_a_graph_or_where_the_driver_refuses(planned):
    """tests/data/driver.c gives these meanings to the streams 900 and 720."""
    _, launches = planned("""
        for stream in (900, 720, 1):
            plans.quantize(BFLOAT16, Matrix(128, 4096), False, "find")(stream, 1, 2, 3, 4)
    """)
    seen = [(each["stream"], len(each["attributes"])) for each in launches]
    assert seen == [(900, 0)] * 3 + [(720, 0)] * 3 + [(1, 1)]


def test_global_scale_and_scale_sums(planned):
    _, launches = planned("""
        for count in (0, 32768, 32769, 2**33):
            plans.global_scale(FLOAT16, count)(0, 1, 2)
        plans.scale_sums(BFLOAT16, Matrix(70, 192), 131)(0, 1, 2, 0, 3, 4)
        plans.dequantize(BFLOAT16, Matrix(0, 64))(0, 0, 0, 0, 0)
    """)
    search = "find_global_scale<Float16, 4>"
    assert outline(launches) == [
        *[(search, 1)] * 2,
        *[("clear", 1), (search, 5), ("clear", 1), (search, 8192)],
        ("scale_sums<BFloat16>", 7),
    ]
