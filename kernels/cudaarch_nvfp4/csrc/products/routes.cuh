// Describes which expert multiplies which tokens. A "route" is one entry of the caller's expert ids. It has a
// row of the result to itself, and shares a row of x with the other routes of its token.
#pragma once

#include <stdint.h>

namespace nvfp4 {

// Up to one tile's worth of routes to the same expert. They are `count` sorted routes, from `first` on.
struct alignas(16) Group {
  uint32_t expert, first, count, unused;
};

struct alignas(8) Route {
  uint32_t out_row, x_row;
};

// _products/launches.py packs these fields in this order.
struct Stack {
  // This is 0 for a product without experts.
  uint32_t experts;
  uint32_t routes_per_token;
  // This is 1 for ids of 8 bytes, and 0 for those of 4.
  uint32_t has_wide_ids;
  // An expert's scales take this many times 16 bytes.
  uint32_t scale_vectors;

  // An id outside the stack gives `experts`, which stands for no expert and a result of zeros.
  __device__ uint32_t expert_of(const void* ids, uint64_t route) const {
    // Both kinds are read as two words, without a branch, so that several reads can be in flight.
    const uint32_t* const words = static_cast<const uint32_t*>(ids) + (route << has_wide_ids);
    const uint32_t id = words[0], high = words[has_wide_ids] * has_wide_ids;
    return id < experts && !high ? id : experts;
  }
};

}  // namespace nvfp4
