"""Check which product kernel each GPU gets, and how it is launched, with the stand-in driver."""

import json
import math
import re
import struct
import textwrap

import pytest
from support import ROOT, default_toolkit, run, write

import hatch_cudaarch as ca

PRELUDE = """
import json
from cudaarch_nvfp4._format.matrix import Matrix
from cudaarch_nvfp4._products.choice import choose
from cudaarch_nvfp4._products.device import Device
from cudaarch_nvfp4._products.launches import prepare, prepare_plain_experts
from cudaarch_nvfp4._products.plan import *
device = Device(0)

def product(batch, rows, cols, experts=0, values="BFloat16", swizzled=True):
    routing = Routing(experts, 8, True) if experts else None
    return Product(values, batch, Matrix(rows, cols, False, swizzled), routing)

def launch(plan, stream=0):
    prepare(device, plan).launch(stream, *range(1024, 9 * 1024, 1024))
"""
SHAPES = [
    (14336, 4096),
    (4096, 14336),
    (4096, 4096),
    (512, 3584),
    (3072, 3072),
    (8192, 2048),
    (5120, 5120),
    (28672, 8192),
    (12288, 3072),
]
BATCHES = [1, 8, 13, 17, 40, 64, 80, 90, 100, 128, 150, 192, 256, 320, 500, 1000]
EVERY_PRODUCT = f"""
products = [product(batch, *shape) for shape in {SHAPES} for batch in {BATCHES}]
for shape in [(1536, 2048), (2048, 768)]:
    products += [product(8 * tokens, *shape, 128) for tokens in (1, 4, 64, 400, 4000)]
plans = [choose(device, each) for each in products]
for stream, plan in enumerate(plans, 1000):
    if plan:
        launch(plan, stream)
sizes = [[*each.weights[:2], each.batch, bool(each.routing)] for each in products]
print(json.dumps([[*each, plan and plan.kernel.name] for each, plan in zip(sizes, plans)]))
"""
CLUSTER, DEPENDENT = 4, 6
# These are multiprocessors, and the clocks in kilohertz and the bus width that the driver reports.
LIMITS = {
    "H100": (132, 1980000, 2619000, 5120),
    "RTX 4090": (128, 2520000, 10501000, 384),
    "RTX 5090": (170, 2407000, 14001000, 512),
    "DGX Spark": (48, 2418000, 4266000, 256),
    "a small GPU with no memory clock": (8, 1300000, 0, 0),
}
GPUS = [str(each.capability) for each in ca.load_registry().arches.values() if each.supports("bf16")]


@pytest.fixture
def planned(launches_on):
    def launches_of(script, capability="9.0", limits="H100", **variables):
        names = ("TEST_MULTIPROCESSORS", "TEST_KILOHERTZ", "TEST_MEMORY_KILOHERTZ", "TEST_MEMORY_BUS_BITS")
        variables |= dict(zip(names, LIMITS[limits], strict=True))
        out, launches = launches_on(capability, PRELUDE + textwrap.dedent(script), **variables)
        for launch in launches:
            launch["family"] = launch["name"].partition("<")[0]
            launch["attributes"] = dict(struct.unpack_from("<i4xi", each) for each in launch["attributes"])
        return json.loads(out or "null"), launches

    return launches_of


def sizes_of(launch):
    names = ["batch", "rows", "cols", "splits", "split_cols", "batch_tiles", "row_tiles", "band_tiles"]
    packed = launch["arguments"][-2]
    return dict(zip(names, struct.unpack_from("<8I", packed, 48), strict=True))


@pytest.mark.parametrize("limits", ["RTX 4090", "a small GPU with no memory clock"])
@pytest.mark.parametrize("capability", GPUS)
def test_every_gpu_covers_each_product_within_its_limits(planned, capability, limits):
    arch = ca.arch(capability)
    products, launches = planned(EVERY_PRODUCT, capability, limits)
    for stream, (rows, cols, batch, is_routed, kernel) in enumerate(products, 1000):
        own = [each for each in launches if each["stream"] == stream]
        assert kernel or not (is_routed or batch <= 64), "few rows never make wide weights"
        if not kernel:
            continue
        (launch,) = [each for each in own if each["family"] in ("few_rows", "tiled", "hopper")]
        sizes, (tile_rows, tile_tokens, *_, needed) = sizes_of(launch), map(int, re.findall(r"\b\d+", kernel))
        assert needed <= launch["shared_memory"] <= arch.shared_memory_per_block
        assert (sizes["batch"], sizes["rows"], sizes["cols"]) == (batch, rows, cols)
        assert sizes["row_tiles"] * tile_rows >= rows and sizes["batch_tiles"] * tile_tokens >= batch
        assert (sizes["splits"] - 1) * sizes["split_cols"] < cols <= sizes["splits"] * sizes["split_cols"]
        # Only hopper.cu takes several tiles in one thread block, and only without splits.
        if launch["family"] != "hopper" or sizes["splits"] > 1:
            assert math.prod(launch["grid"]) >= sizes["batch_tiles"] * sizes["row_tiles"] * sizes["splits"]
        assert launch["attributes"].get(CLUSTER, 1) == (sizes["splits"] if arch.supports("clusters") else 1)
        assert (own[-1]["family"] == "add_splits") == (sizes["splits"] > 1 and not arch.supports("clusters"))
        assert all((DEPENDENT in each["attributes"]) == arch.supports("dependent-launch") for each in own)
    assert any(each["family"] == "hopper" for each in launches) == arch.supports("wgmma")


def test_every_tiled_shape_fits_the_smallest_shared_memory(planned):
    script = "print(json.dumps([each.name for each in device.kernels if each.family == TILED]))"
    smallest = min(GPUS, key=lambda each: ca.arch(each).shared_memory_per_block)
    assert planned(script, smallest)[0] == planned(script)[0] != []


def test_no_shape_is_compiled_in_vain(planned):
    chosen = set()
    for gpu in [("9.0", "H100"), ("8.9", "RTX 4090"), ("12.0", "RTX 5090"), ("12.1", "DGX Spark")]:
        chosen |= {each[-1] for each in planned(EVERY_PRODUCT, *gpu)[0]}
    compiled, _ = planned(
        'print(json.dumps([each.name for each in device.kernels if "BFloat16" in each.name]))'
    )
    assert set(compiled) - chosen == set()


@pytest.mark.parametrize(
    "gpu", [("9.0", "H100"), ("8.9", "RTX 4090"), ("12.0", "RTX 5090")], ids=lambda gpu: gpu[1]
)
def test_a_few_long_rows_are_split_across_the_gpu(planned, gpu):
    _, launches = planned("for batch in (1, 16): launch(choose(device, product(batch, 256, 65536)))", *gpu)
    grids = [math.prod(each["grid"]) for each in launches if each["family"] != "add_splits"]
    assert len(grids) == 2 and min(grids) >= LIMITS[gpu[1]][0] // 3 > 256 // 16


@pytest.mark.parametrize(
    "gpu", [("8.9", "RTX 4090"), ("12.0", "RTX 5090"), ("12.1", "DGX Spark")], ids=lambda gpu: gpu[1]
)
def test_prompts_get_the_tiled_kernel(planned, gpu):
    script = """
        plans = [choose(device, product(batch, 14336, 4096)) for batch in (1, 100, 512)]
        print(json.dumps([plan and plan.kernel.family for plan in plans]))
    """
    assert planned(script, *gpu)[0] == ["few_rows", "tiled", "tiled"]


def test_slow_memory_and_fast_tensor_cores_move_the_change_to_cublas(planned):
    script = "print(max(m for m in range(16, 40000, 112) if choose(device, product(m, 14336, 4096))))"
    b200, same_with_slow_memory = (planned(script, "10.0", each)[0] for each in ("H100", "DGX Spark"))
    spark, _ = planned(script, "12.1", "DGX Spark")
    assert 64 < b200 < same_with_slow_memory < spark and b200 < 512


def test_an_older_gpus_code_gets_no_cluster_and_no_dependent_launch(planned):
    _, launches = planned("launch(choose(device, product(1, 256, 65536)))", "12.0", TEST_COMPILED_FOR=80)
    assert [(each["family"], each["attributes"]) for each in launches] == [
        ("few_rows", {}),
        ("add_splits", {}),
    ]


@pytest.mark.parametrize("largest", [1, 2])
def test_a_gpu_with_small_clusters_or_none(planned, largest):
    _, launches = planned(EVERY_PRODUCT, TEST_LARGEST_CLUSTER=largest)
    assert max(each["attributes"].get(CLUSTER, 1) for each in launches) == largest
    assert all(sizes_of(each)["splits"] <= largest for each in launches if each["family"] == "hopper")


def test_the_tensor_cores_rate_is_the_gpus_and_not_the_codes(planned):
    rate, _ = planned("print(device.limits.multiplies_per_clock)", "8.9", TEST_COMPILED_FOR=80)
    assert rate == ca.arch("8.9").bf16_multiplies_per_clock != ca.arch("8.0").bf16_multiplies_per_clock


def test_a_stream_that_refuses_clusters_gets_no_splits(planned):
    """tests/data/driver.c gives that meaning to the stream 720."""
    _, launches = planned("for stream in (1, 720): launch(choose(device, product(1, 256, 65536)), stream)")
    assert [(sizes_of(each)["splits"] > 1, CLUSTER in each["attributes"]) for each in launches] == [
        (True, True),
        (False, False),
    ]


def test_what_no_tensor_core_kernel_takes(planned):
    script = """
        cases = [product(4, 256, 1056), product(4, 256, 1056, values="Float32"), product(4, 256, 1040)]
        cases += [product(4, 256, 1056, swizzled=False), product(0, 256, 1056), product(4, 2**22, 2**14)]
        print(json.dumps([choose(device, each) is not None for each in cases]))
        prepare_plain_experts(device, product(16, 256, 1040, 4)).launch(0, *range(8))
    """
    found, (launch,) = planned(script)
    assert (found, launch["name"]) == ([True] + [False] * 5, "plain_experts<BFloat16>")
    assert planned(script, "7.5")[0] == [False] * 6


def test_hopper_needs_swizzled_scales_and_even_rows(planned):
    script = """
        cases = [product(128, 4096, 4096), product(128, 4097, 4096), product(48, 4096, 4096, swizzled=False)]
        launch(choose(device, cases[0]))
        print(json.dumps([(plan := choose(device, each)) and plan.kernel.family == HOPPER for each in cases]))
    """
    found, (launch,) = planned(script)
    assert found[0] and not any(found[1:])
    rows, tokens = map(int, re.findall(r"\b\d+", launch["name"])[:2])
    # The stand-in's maps hold the address, the sizes, the stride, the box and the swizzle.
    x, codes = (struct.unpack_from("<7Q", each) for each in launch["arguments"][2:4])
    assert (x, codes) == ((2048, 8192, 128, 8192, 128, tokens, 3), (4096, 2048, 4096, 2048, 64, rows, 2))


def test_hopper_reads_the_tokens_that_were_gathered_into_scratch_memory(planned):
    script = """
        plan = choose(device, product(32000, 1536, 2048, 128))
        launch(plan)
        print(prepare(device, plan).scratch_bytes)
    """
    scratch_bytes, (sort, gather, launch) = planned(script)
    assert [each["family"] for each in (sort, gather, launch)] == ["sort_routes", "gather_tokens", "hopper"]
    scratch, gathered, _, routes = struct.unpack(
        "<4Q", b"".join([sort["arguments"][0], *gather["arguments"][:3]])
    )
    assert routes == scratch + 16 * sizes_of(launch)["batch_tiles"]
    assert routes + 8 * 32000 <= gathered == scratch + scratch_bytes - 32000 * 2048 * 2
    x, codes = (struct.unpack_from("<3Q", each) for each in launch["arguments"][2:4])
    assert (x, codes) == ((gathered, 4096, 32000), (4096, 1024, 128 * 1536))


@pytest.mark.parametrize("tokens", [64, 4000])
def test_the_structs_are_packed_as_the_kernels_declare_them(planned, tmp_path, tokens):
    _, (sort, launch) = planned(f"launch(choose(device, product({tokens} * 8, 1536, 2048, 128)))", "12.0")
    source = """
        #include <cstdio>
        using std::min;
        #include "products/problem.cuh"
        #include "products/routes.cuh"
        int main() {
          using namespace nvfp4;
          struct { Arrays arrays; Sizes sizes; Stack stack; } read;
          if (std::fread(&read, 1, sizeof read + 1, std::fopen("arguments", "rb")) != sizeof read) return 1;
          const auto& [a, sizes, stack] = read;
          std::printf("%p %p %p %p %p %p ", a.out, a.x, a.bias, a.data, a.scales, a.global_scale);
          for (auto each : {sizes.batch, sizes.rows, sizes.cols, sizes.split_cols, sizes.batch_tiles,
                            stack.experts, stack.routes_per_token, stack.has_wide_ids, stack.scale_vectors})
            std::printf("%u ", each);
        }
    """
    write(tmp_path, {"main.cpp": source})
    (tmp_path / "arguments").write_bytes(b"".join(launch["arguments"][index] for index in (0, 2, 3)))
    stand_ins = [
        "-D__device__=",
        "-D__host__=",
        "-D__forceinline__=",
        "-D__umul64hi(a, b)=0",
        "-include",
        "algorithm",
    ]
    run(
        default_toolkit().host.path,
        "-std=c++17",
        *stand_ins,
        f"-I{ROOT}/kernels/cudaarch_nvfp4/csrc",
        "main.cpp",
        cwd=tmp_path,
    ).succeeded()
    routes, group_size, groups = struct.unpack("<3I", b"".join(sort["arguments"][3:]))
    # In the worst case each of 128 experts, and the routes to none, end with a group of one.
    assert groups == 129 + (routes - 129) // group_size
    expected = [
        *range(1024, 7 * 1024, 1024),
        tokens * 8,
        1536,
        2048,
        2048,
        groups,
        128,
        8,
        1,
        1536 * 128 // 16,
    ]
    assert [
        int(each, 0) for each in run(tmp_path / "a.out", cwd=tmp_path).succeeded().out.split()
    ] == expected
