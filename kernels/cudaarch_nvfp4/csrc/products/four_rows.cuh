// Adds and stores the sums of four adjacent rows for one token.
#pragma once

#include <stdint.h>

#include "../exact.cuh"

namespace nvfp4 {

__device__ __forceinline__ void add_to(float (&sums)[4], float4 more) {
  sums[0] = exact::add(sums[0], more.x), sums[1] = exact::add(sums[1], more.y);
  sums[2] = exact::add(sums[2], more.z), sums[3] = exact::add(sums[3], more.w);
}

// Stores those of four 16-bit values, from `row` on, that lie within `rows`.
__device__ __forceinline__ void store_rows(uint16_t* target, uint2 values, uint32_t row, uint32_t rows) {
  if (rows % 4 == 0) {
    if (row < rows) *reinterpret_cast<uint2*>(target) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + i < rows) target[i] = (i < 2 ? values.x : values.y) >> i % 2 * 16;
  }
}

}  // namespace nvfp4
