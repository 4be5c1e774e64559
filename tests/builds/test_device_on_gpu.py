"""`binding = "device"` with a real driver. Each script runs in a new process, which has made no CUDA call."""

import textwrap

import pytest
from support import NeedsOtherHardware, built_site, library, project, python

import hatch_cudaarch as ca

pytestmark = pytest.mark.gpu

SOURCE = """
    #include <cooperative_groups.h>
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    namespace cg = cooperative_groups;
    struct alignas(64) Aligned { int values[32]; };
    __constant__ float factor;
    template <class T> __global__ void add(T* x, int count, T amount) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < count) x[i] += amount;
    }
    template __global__ void add<float>(float*, int, float);
    template __global__ void add<int>(int*, int, int);
    __global__ void mixed(char a, double* out, short b, const __grid_constant__ Aligned c, bool d, __half e,
                          __nv_bfloat16 f) {
      out[0] = a, out[1] = b, out[2] = c.values[31], out[3] = d, out[4] = float(e), out[5] = float(f);
      out[6] = factor;
    }
    __global__ void reverse(int* x, int count) {
      __shared__ int offset;
      extern __shared__ int held[];
      for (int i = threadIdx.x; i < count; i += blockDim.x) held[i] = x[i];
      if (threadIdx.x == 0) offset = count - 1;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = held[offset - i];
    }
    __global__ void count_together(int* x) {
      atomicAdd(x, 1);
      cg::this_grid().sync();
      x[1 + blockIdx.x] = *x;
    }
    #if __CUDA_ARCH__ >= 900
    __global__ void cluster_size(int* x) {
      cudaGridDependencySynchronize();
      x[blockIdx.x] += cg::this_cluster().num_blocks();
    }
    #endif
"""
PRELUDE = """
import ctypes, struct, threading
from concurrent.futures import ThreadPoolExecutor
from demo._cudaarch import call_driver, gpu, load
kernels = load("_ops")
"""


@pytest.fixture(scope="module")
def passes(tmp_path_factory):
    folder = project(
        tmp_path_factory.mktemp("device") / "p", library('binding = "device"'), {"csrc/k.cu": SOURCE}
    )
    site = built_site(folder, "native")
    return lambda script: python("-c", PRELUDE + textwrap.dedent(script), cwd=site).succeeded()


def test_with_the_driver_alone_and_in_a_context_of_the_callers(passes):
    passes("""
        call_driver("cuCtxCreate_v2", ctypes.byref(context := ctypes.c_void_p()), 0, 0)
        call_driver("cuMemAlloc_v2", ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(4))
        call_driver("cuMemsetD32_v2", address, 40, ctypes.c_size_t(1))
        kernels.launch("add<int>", 1, 1, address, 1, 2)
        call_driver("cuMemcpyDtoH_v2", ctypes.byref(value := ctypes.c_int()), address, ctypes.c_size_t(4))
        assert value.value == 42
    """)


def test_a_thread_without_a_context_on_every_path(passes):
    """With several GPUs the loader asks for the thread's context first. A second one is made up here."""
    passes("""
        import torch, demo._cudaarch as loader
        x = torch.zeros(4, device="cuda")
        with_one_gpu = kernels["add<float>"].prepare(1, 4)
        found = loader.driver()
        loader.driver = lambda: found._replace(gpus=found.gpus * 2)
        for launch in (with_one_gpu, kernels["add<float>"].prepare(1, 4)):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(launch, 0, x.data_ptr(), 4, 1).result()
            launch(0, x, 4, 1)
        assert x.tolist() == [4] * 4
    """)


def test_arguments_variables_and_large_shared_memory(passes):
    passes("""
        import torch
        out = torch.zeros(7, dtype=torch.float64, device="cuda")
        address, size = kernels.variable("factor")
        call_driver("cuMemcpyHtoD_v2", ctypes.c_uint64(address), struct.pack("f", 2.5), ctypes.c_size_t(size))
        kernels.launch("mixed", 1, 1, 7, out, -3, struct.pack("32i", *range(32)), True, 0.5, -1.25)
        assert out.tolist() == [7, -3, 31, 1, 0.5, -1.25, 2.5]
        count = (gpu().shared_memory_per_block - 16) // 4
        x = torch.arange(count, dtype=torch.int32, device="cuda")
        kernels.launch("reverse", 1, 256, x, count, shared_memory=4 * count)
        assert x.tolist() == list(reversed(range(count)))
        try:
            kernels.launch("reverse", 1, 256, x, count, shared_memory=gpu().shared_memory_per_block)
        except ValueError:
            exit()
        raise AssertionError("the static shared memory was not counted")
    """)


def test_threads_streams_and_a_first_launch_in_a_graph(passes):
    passes("""
        import torch
        x = torch.zeros(8, 1000, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernels.launch("add<float>", 8, 1024, x, 8000, 1)
        assert x.sum() == 0
        graph.replay(), graph.replay(), torch.cuda.synchronize()
        launch = kernels["add<float>"].prepare(1, 1024)
        streams = [0, torch.cuda.Stream().cuda_stream, 0, torch.cuda.Stream()] * 2
        jobs = [(stream, x[row].data_ptr(), row) for row, stream in enumerate(streams)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda job: [launch(job[0], job[1], 1000, job[2]) for _ in range(500)], jobs))
        torch.cuda.synchronize()
        assert x.tolist() == [[2 + 500 * row] * 1000 for row in range(8)]
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8), x.zero_()
            kernels.launch("add<float>", 8, 1024, x, 8000, 1)
            assert x.sum() == 8000
    """)


def test_launch_attributes(passes):
    if not ca.arch(ca.gpus()[0].capability).supports("clusters"):
        raise NeedsOtherHardware("needs a GPU with thread block clusters")
    passes("""
        import torch
        x = torch.zeros(33, dtype=torch.int32, device="cuda")
        kernels.launch("count_together", 32, 1, x, cooperative=True, priority=-1)
        assert x.tolist() == [32] * 33
        kernels.launch("cluster_size", 32, 1, x, cluster_dimension=4, programmatic_stream_serialization=True)
        assert x.tolist() == [36] * 32 + [32]
        most, multiprocessors = gpu().shared_memory_per_block, kernels.device_attribute(16)
        resident = [kernels["cluster_size"].resident_thread_blocks(1, most, size) for size in (1, 4)]
        assert resident[0] == multiprocessors and resident[1] % 4 == 0 and 0 < resident[1] <= multiprocessors
        if gpu().capability in ("9.0", "10.0"):
            kernels.launch("cluster_size", 32, 1, x, cluster_dimension=16)
            assert x[0] == 52
    """)


def test_cupy_passes_arrays_and_loads_the_same_file(passes):
    pytest.importorskip("cupy", exc_type=ImportError)
    passes("""
        import cupy
        kernel = kernels["add<float>"]
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.ones(1 << 26, cupy.float32)
            kernel.launch(1 << 16, 1024, x, x.size, 2)
            kernel.launch(1 << 16, 1024, x, x.size, cupy.float32(1), stream=stream)
            function = cupy.RawModule(path=str(kernel.file)).get_function(kernel.symbol)
            function((1 << 16,), (1024,), (x, cupy.int32(x.size), cupy.float32(3)))
            assert (x == 7).all()
    """)


def test_cuda_core_loads_the_same_file(passes):
    pytest.importorskip("cuda.core", exc_type=ImportError)
    passes("""
        import numpy, torch
        from cuda.core import Device, LaunchConfig, ObjectCode, launch
        x, kernel = torch.zeros(4, dtype=torch.int32, device="cuda"), kernels["add<int>"]
        torch.cuda.synchronize(), Device().set_current()
        stream = Device().create_stream()
        theirs = ObjectCode.from_fatbin(str(kernel.file)).get_kernel(kernel.symbol)
        launch(stream, LaunchConfig(grid=1, block=4), theirs, x.data_ptr(), numpy.int32(4), numpy.int32(5))
        kernel.launch(1, 4, x, 4, 1, stream=stream)
        stream.sync()
        assert x.tolist() == [6] * 4
    """)


def test_a_gpu_that_is_not_the_current_one(passes):
    if len(ca.gpus()) < 2:
        raise NeedsOtherHardware("needs two GPUs")
    passes("""
        import torch
        first, second = (torch.zeros(4, device=index) for index in (0, 1))
        kernels.launch("add<float>", 1, 4, second, 4, 1)
        assert second.sum() == 4 and torch.cuda.current_device() == 0
    """)
