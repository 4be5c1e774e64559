// Finishes a product whose columns were split among thread blocks, on a GPU without clusters.
#include "../common.cuh"
#include "../exact.cuh"
#include "../floats.cuh"
#include "grid.cuh"

namespace nvfp4 {

constexpr int kAddingThreads = 256;

// Computes out[count] from partials[splits, count].
template <class T>
__global__ void __launch_bounds__(kAddingThreads)
    add_splits(uint16_t* out, const float* partials, uint32_t count, uint32_t splits) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const uint32_t index = blockIdx.x * kAddingThreads + threadIdx.x;
  if (index >= count) return;
  float sum[2] = {};
#pragma unroll 4
  for (uint32_t split = 0; split < splits; ++split) {
    sum[0] = exact::add(sum[0], partials[uint64_t{split} * count + index]);
  }
  out[index] = T::pack(sum);
}

NVFP4_INSTANTIATE(add_splits<BFloat16>);
NVFP4_INSTANTIATE(add_splits<Float16>);

}  // namespace nvfp4
