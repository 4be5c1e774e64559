// Converts bf16, fp16 or fp32 to NVFP4. Each thread converts whole blocks of 16 values.
#include <cooperative_groups.h>

#include "common.cuh"
#include "floats.cuh"
#include "global_scale.cuh"
#include "layout.cuh"
#include "quantize.cuh"

namespace nvfp4 {

// `*global_scale` is an input if `reads_scale`. Otherwise it gets the scale that was used: `scale` or, if
// `finds_scale`, the one that each thread block finds by reading all of `x`. The first
// `padding_thread_blocks` of the grid only clear padding.
template <class T, class Walk>
__global__ void __launch_bounds__(kThreads)
    quantize(const typename T::Bits* __restrict__ x, uint2* __restrict__ data, uint8_t* __restrict__ scales,
             float* __restrict__ global_scale, float scale, const Layout layout,
             uint32_t padding_thread_blocks, bool reads_scale, bool finds_scale) {
  if (blockIdx.x < padding_thread_blocks) {
    clear_padding_rows(scales, layout, uint64_t{blockIdx.x} * kThreads + threadIdx.x);
    return;
  }
  const uint32_t thread_block = blockIdx.x - padding_thread_blocks;
  float g = reads_scale ? *global_scale : scale;
  Block<T> blocks[Walk::kBlocks];
  for_each_block<Walk>(layout, thread_block,
                       [&](int i, uint64_t at) { Walk::load(blocks[i], x, layout, at); });
  if constexpr (Walk::kBlocks == 1) {
    if (finds_scale) g = partial_global_scale<T>(x, layout.blocks * kBlock, 0, 1);
  }
  if (!reads_scale && thread_block == 0 && threadIdx.x == 0) *global_scale = g;
  for_each_block<Walk>(layout, thread_block,
                       [&](int i, uint64_t at) { store(blocks[i], at, g, data, scales, layout); });
}

// Finds the global scale and converts `x` in one cooperative launch. Each thread keeps its blocks in
// registers while the grid agrees on the scale, so the whole grid must be resident at once.
template <class T, class Walk>
__global__ void __launch_bounds__(kThreads)
    find_scale_and_quantize(const typename T::Bits* __restrict__ x, uint2* __restrict__ data,
                            uint8_t* __restrict__ scales, float* global_scale, const Layout layout,
                            uint32_t padding_thread_blocks) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *global_scale = 0;
  Block<T> blocks[Walk::kBlocks];
  for_each_block<Walk>(layout, blockIdx.x, [&](int i, uint64_t at) { Walk::load(blocks[i], x, layout, at); });
  for (uint32_t each = blockIdx.x; each < padding_thread_blocks; each += gridDim.x) {
    clear_padding_rows(scales, layout, uint64_t{each} * kThreads + threadIdx.x);
  }
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  grid.sync();
  uint32_t key = kKeyOffset<T>;
  for_each_block<Walk>(layout, blockIdx.x,
                       [&](int i, uint64_t) { key = blocks[i].largest_key(key, kKeyOffset<T>); });
  const float own = scale_for_largest<T>(key);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(global_scale), __float_as_uint(own));
  grid.sync();
  const float g = *global_scale;
  for_each_block<Walk>(layout, blockIdx.x,
                       [&](int i, uint64_t at) { store(blocks[i], at, g, data, scales, layout); });
}

#define NVFP4_INSTANTIATE_QUANTIZE(T)                        \
  NVFP4_INSTANTIATE(quantize<T, RowWalk<1>>);                \
  NVFP4_INSTANTIATE(quantize<T, RowWalk<2>>);                \
  NVFP4_INSTANTIATE(quantize<T, ColumnWalk>);                \
  NVFP4_INSTANTIATE(find_scale_and_quantize<T, RowWalk<1>>); \
  NVFP4_INSTANTIATE(find_scale_and_quantize<T, RowWalk<4>>)

NVFP4_INSTANTIATE_QUANTIZE(BFloat16);
NVFP4_INSTANTIATE_QUANTIZE(Float16);
NVFP4_INSTANTIATE_QUANTIZE(Float32);

}  // namespace nvfp4
