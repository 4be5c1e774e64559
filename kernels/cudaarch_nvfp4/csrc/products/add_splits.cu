// Finishes a product whose columns were split among thread blocks, on a GPU without clusters.
#include "../common.cuh"
#include "../floats.cuh"
#include "four_rows.cuh"
#include "grid.cuh"

namespace nvfp4 {

constexpr int kAddingThreads = 256;

// Computes out[batch, rows] from partials[splits, batch, rows padded to 4]. Each thread has four rows.
template <class T>
__global__ void __launch_bounds__(kAddingThreads)
    add_splits(uint16_t* out, const float4* partials, uint32_t batch, uint32_t rows, uint32_t splits) {
  const uint32_t index = blockIdx.x * kAddingThreads + threadIdx.x, across = ceil_div(rows, 4);
  const uint32_t token = index / across, row = index % across * 4;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (token >= batch) return;
  float sums[4] = {};
#pragma unroll 4
  for (uint32_t split = 0; split < splits; ++split) add_to(sums, partials[split * batch * across + index]);
  store_rows(out + uint64_t{token} * rows + row, {T::pack(sums), T::pack(sums + 2)}, row, rows);
}

NVFP4_INSTANTIATE(add_splits<BFloat16>);
NVFP4_INSTANTIATE(add_splits<Float16>);

}  // namespace nvfp4
