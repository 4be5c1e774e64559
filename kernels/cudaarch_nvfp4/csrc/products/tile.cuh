// Finds the tokens and the weights of one tile of the result, with or without experts.
#pragma once

#include <stdint.h>

#include "problem.cuh"
#include "routes.cuh"

namespace nvfp4 {

// With experts, `batch` counts routes, and each batch tile is one of `groups` from sort_routes.cu. Only
// few_rows.cu also takes routes that are not sorted. Then `groups` is null, and each route has a batch tile.
struct Routes {
  const void* ids;
  const Group* groups;
};

// Returns a thread block's share of a grid of [a band's batch tiles x splits, row tiles, bands].
__device__ __forceinline__ Share own_share(const Sizes& sizes) {
  // A division takes tens of instructions, which small products notice.
  uint32_t in_band = blockIdx.x, split = 0;
  if (sizes.splits > 1) in_band = blockIdx.x / sizes.splits, split = blockIdx.x % sizes.splits;
  return {blockIdx.z * sizes.band_tiles + in_band, blockIdx.y, split, sizes};
}

// With experts, call one of the `follow` methods once earlier kernels have finished. If that returns false,
// the tile has no tokens.
template <uint32_t Tokens>
class Tile {
 public:
  // The bias and the global scale are those of the expert.
  Arrays arrays;
  Share share;
  uint32_t expert = 0;
  // The tile has `tokens` rows of x, or of the sorted routes, from `first` on.
  uint32_t first, tokens;

  __device__ __forceinline__ Tile(const Arrays& arrays, const Share& share, const Sizes& sizes)
      : arrays(arrays),
        share(share),
        first(share.batch_tile * Tokens),
        tokens(min(Tokens, sizes.batch - first)) {}

  __device__ __forceinline__ bool follow_groups(const Group* groups, const Stack& stack, const Sizes& sizes) {
    const Group group = groups[share.batch_tile];
    first = group.first, tokens = group.count;
    sorted = reinterpret_cast<const Route*>(groups + sizes.batch_tiles) + first;
    take_expert(group.expert, stack, sizes);
    return tokens;
  }

  // Among each 64 adjacent routes, the first to an expert takes the later ones along, so that its weights are
  // read once. That is quicker than sorting a few routes. Every lane of a warp must call this.
  __device__ __forceinline__ bool follow_ids(const void* ids, const Stack& stack, const Sizes& sizes) {
    first = share.batch_tile, routes_per_token = stack.routes_per_token;
    const uint32_t own = stack.expert_of(ids, first), earlier = first % 64;
    uint64_t same = 0;
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t route = first - earlier + half * kWarp + threadIdx.x % kWarp;
      const bool matches = stack.expert_of(ids, min(route, sizes.batch - 1)) == own && route < sizes.batch;
      same |= uint64_t{__ballot_sync(~0u, matches)} << half * kWarp;
    }
    companions = same >> earlier;
    tokens = min(__popcll(companions), Tokens);
    take_expert(own, stack, sizes);
    return (__popcll(same) - __popcll(companions)) % Tokens == 0;
  }

  // These lead from the first expert's codes and scales to those of the tile's.
  __device__ uint64_t code_offset(const Sizes& sizes) const {
    return uint64_t{expert} * sizes.rows * (sizes.cols / 2);
  }
  __device__ uint64_t scale_offset(const Stack& stack) const {
    return uint64_t{expert} * stack.scale_vectors * 16;
  }

  // These give the rows of the result and of x for one of the tile's tokens.
  __device__ uint32_t out_row(uint32_t index) const {
    return sorted ? sorted[index].out_row : companions ? companion(index) : first + index;
  }
  __device__ uint32_t x_row(uint32_t index) const {
    return sorted ? sorted[index].x_row : companions ? companion(index) / routes_per_token : first + index;
  }

 private:
  // A tile without an expert sums no columns, and so stores zeros.
  __device__ __forceinline__ void take_expert(uint32_t id, const Stack& stack, const Sizes& sizes) {
    if (id == stack.experts) {
      share.end_col = share.first_col, arrays.bias = nullptr, arrays.global_scale = nullptr;
      return;
    }
    expert = id, arrays.global_scale += id;
    if (arrays.bias) arrays.bias += uint64_t{id} * sizes.rows;
  }

  __device__ uint32_t companion(uint32_t index) const {
    uint64_t left = companions;
#pragma unroll 1
    for (; index; --index) left &= left - 1;
    return first + __ffsll(left) - 1;
  }

  const Route* sorted = nullptr;
  // Bit i is set if route `first` + i goes to the tile's expert.
  uint64_t companions = 0;
  uint32_t routes_per_token = 1;
};

}  // namespace nvfp4
