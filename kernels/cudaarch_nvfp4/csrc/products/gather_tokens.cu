// Copies rows of x into the order of the sorted routes, because hopper.cu can only read adjacent rows.
#include "../common.cuh"
#include "grid.cuh"
#include "routes.cuh"

namespace nvfp4 {

constexpr uint32_t kGatheringThreads = 256;

// `out` has `vectors` vectors in all, and a row has `row_vectors`.
template <int VectorsPerThread>
__global__ void __launch_bounds__(kGatheringThreads)
    gather_tokens(uint4* out, const uint4* x, const Route* sorted, uint32_t vectors, uint32_t row_vectors) {
  const uint32_t first = blockIdx.x * (kGatheringThreads * VectorsPerThread) + threadIdx.x;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  uint4 read[VectorsPerThread];
#pragma unroll
  for (int i = 0; i < VectorsPerThread; ++i) {
    const uint32_t vector = min(first + i * kGatheringThreads, vectors - 1);
    read[i] = x[sorted[vector / row_vectors].x_row * row_vectors + vector % row_vectors];
  }
#pragma unroll
  for (int i = 0; i < VectorsPerThread; ++i) {
    if (first + i * kGatheringThreads < vectors) out[first + i * kGatheringThreads] = read[i];
  }
}

NVFP4_INSTANTIATE(gather_tokens<4>);

}  // namespace nvfp4
