// Converts weights to NVFP4, giving each block the scale with the least weighted squared error among several.
// One thread searches for one block. reference.py defines the constants and the order of every operation.
#include "common.cuh"
#include "e2m1.cuh"
#include "exact.cuh"
#include "floats.cuh"
#include "layout.cuh"
#include "quantize.cuh"

namespace nvfp4 {

constexpr int kSearchBelow = 2, kWeightedSearchBelow = 12, kSearchAbove = 7;
constexpr float kSearchDamping = 0x1p-12f;
constexpr int kE4m3MaxByte = kE4m3Nan - 1;

__device__ __forceinline__ float inverse(float magnitude) {
  return exact::reciprocal(exact::max(magnitude, kSmallestNormal));
}

// Turns the importance of one column of blocks into weights for its errors. `importance` may be null.
__device__ __forceinline__ void load_weights(float (&weights)[kBlock], const uint32_t* importance,
                                             const Layout& layout, uint64_t col) {
  Block<Float32> given{};
  if (importance) RowWalk<1>::load(given, importance, layout, col);
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    // Given a NaN, min returns its other operand, so NaN counts as the largest importance.
    weights[i] = importance ? exact::max(exact::min(given.value(i), Float32::kMax), 0.0f) : 1.0f;
    largest = exact::max(largest, weights[i]);
  }
  const float unit = inverse(largest);
#pragma unroll
  for (float& weight : weights) weight = exact::add(exact::multiply(weight, unit), kSearchDamping);
}

// Adds the second half of the terms to the first until one is left.
template <int Count = kBlock>
__device__ __forceinline__ float sum_by_halves(float (&terms)[kBlock]) {
  if constexpr (Count == 1) {
    return terms[0];
  } else {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) terms[i] = exact::add(terms[i], terms[i + Count / 2]);
    return sum_by_halves<Count / 2>(terms);
  }
}

// `unit` is the inverse of the block's maximum. In that unit, squares neither overflow nor vanish.
template <class T>
__device__ __forceinline__ float error_of(const Block<T>& block, const float (&weights)[kBlock], float step,
                                          float unit) {
  const float factor = factor_for(step), relative_step = exact::multiply(step, unit);
  float squares[kBlock];
#pragma unroll
  for (int first = 0; first < kBlock; first += 8) {
    float rounded[8];
    decode_e2m1(block.encode(first, factor), rounded);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float relative = exact::multiply(block.value(first + i), unit);
      const float miss = exact::subtract(exact::multiply(rounded[i], relative_step), relative);
      squares[first + i] = exact::multiply(exact::multiply(miss, miss), weights[first + i]);
    }
  }
  return sum_by_halves(squares);
}

// Ties go to `plain`, and then to the smaller scale. A candidate whose error is NaN never wins.
template <class T>
__device__ __forceinline__ uint32_t best_scale(const Block<T>& block, const float (&weights)[kBlock],
                                               int below, int plain, float g, float amax) {
  const float unit = inverse(amax);
  uint32_t best = plain;
  float least = Float32::kMax;
#pragma unroll 1
  for (int tried = 0; tried <= below + kSearchAbove; ++tried) {
    const int offset = tried == 0 ? 0 : tried - below - (tried <= below);
    const uint32_t candidate = min(max(plain + offset, 0), kE4m3MaxByte);
    const float error = error_of(block, weights, exact::multiply(g, decode_e4m3(candidate, 0)), unit);
    if (exact::greater(least, error)) least = error, best = candidate;
  }
  return best;
}

// `importance` is null, or has a float32 for each column of values. The first `padding_thread_blocks` of the
// grid only clear padding.
template <class T, class Walk>
__global__ void __launch_bounds__(kThreads)
    quantize_by_search(const typename T::Bits* __restrict__ x, uint2* __restrict__ data,
                       uint8_t* __restrict__ scales, const float* __restrict__ global_scale,
                       const uint32_t* __restrict__ importance, const Layout layout,
                       uint32_t padding_thread_blocks) {
  if (blockIdx.x < padding_thread_blocks) {
    clear_padding_rows(scales, layout, uint64_t{blockIdx.x} * kThreads + threadIdx.x);
    return;
  }
  for_each_block<Walk>(layout, blockIdx.x - padding_thread_blocks, [&](int, uint64_t at) {
    Block<T> block;
    Walk::load(block, x, layout, at);
    float weights[kBlock];
    load_weights(weights, importance, layout, layout.position(at).col);
    const int below = importance ? kWeightedSearchBelow : kSearchBelow;
    store(block, at, *global_scale, data, scales, layout, [&](uint32_t plain, float g, float amax) {
      return best_scale(block, weights, below, plain, g, amax);
    });
  });
}

#define NVFP4_INSTANTIATE_SEARCH(T)                     \
  NVFP4_INSTANTIATE(quantize_by_search<T, RowWalk<1>>); \
  NVFP4_INSTANTIATE(quantize_by_search<T, ColumnWalk>)

NVFP4_INSTANTIATE_SEARCH(BFloat16);
NVFP4_INSTANTIATE_SEARCH(Float16);
NVFP4_INSTANTIATE_SEARCH(Float32);

}  // namespace nvfp4
