// Finds the tokens and the weights of a thread block, with or without experts. The mma.sync kernels use this.
#pragma once

#include <stdint.h>

#include "problem.cuh"
#include "routes.cuh"

namespace nvfp4 {

// With experts, `batch` counts routes, and each batch tile is one of `groups` from sort_routes.cu. If
// `groups` is null, each route is a tile of its own, and `ids` has its expert.
struct Routes {
  const void* ids;
  const Group* groups;
};

// The grid is [a band's batch tiles x splits, row tiles, bands].
template <uint32_t Tokens>
class Tile {
 public:
  // Once `follow` has returned, the bias and the global scale are those of the expert.
  Arrays arrays;
  Share share;
  uint32_t tokens;
  // These lead from the first expert's codes and scales to those of the tile's.
  uint64_t code_offset = 0, scale_offset = 0;

  __device__ __forceinline__ Tile(const Arrays& arrays, const Sizes& sizes)
      : arrays(arrays), share(own_share(sizes)), first(share.batch_tile * Tokens), first_x(first) {
    tokens = min(Tokens, sizes.batch - first);
  }

  // The last band may have room for more tiles than are left.
  __device__ bool is_spare(const Sizes& sizes) const { return share.batch_tile >= sizes.batch_tiles; }

  // Reads the tile's expert and tokens, once earlier kernels have finished. An empty group gives false.
  __device__ __forceinline__ bool follow(const Routes& routes, const Stack& stack, const Sizes& sizes) {
    const uint32_t index = share.batch_tile;
    const Group group =
        routes.groups ? routes.groups[index] : Group{stack.expert_of(routes.ids, index), index, 1};
    first = group.first, tokens = group.count;
    if (routes.groups) {
      sorted = reinterpret_cast<const Route*>(routes.groups + sizes.batch_tiles) + first;
    } else {
      first_x = index / stack.routes_per_token;
    }
    if (group.expert == stack.experts) {
      share.end_col = share.first_col, arrays.bias = nullptr;
    } else {
      code_offset = uint64_t{group.expert} * sizes.rows * (sizes.cols / 2);
      scale_offset = uint64_t{group.expert} * stack.scale_vectors * 16;
      arrays.global_scale += group.expert;
      if (arrays.bias) arrays.bias += uint64_t{group.expert} * sizes.rows;
    }
    return tokens;
  }

  // These give the rows of the result and of x for one of the tile's tokens.
  __device__ uint32_t out_row(uint32_t index) const { return sorted ? sorted[index].out_row : first + index; }
  __device__ uint32_t x_row(uint32_t index) const { return sorted ? sorted[index].x_row : first_x + index; }

 private:
  static __device__ __forceinline__ Share own_share(const Sizes& sizes) {
    // A division takes tens of instructions, which small products notice.
    uint32_t in_band = blockIdx.x, split = 0;
    if (sizes.splits > 1) in_band = blockIdx.x / sizes.splits, split = blockIdx.x % sizes.splits;
    return {blockIdx.z * sizes.band_tiles + in_band, blockIdx.y, split, sizes};
  }

  uint32_t first, first_x;
  const Route* sorted = nullptr;
};

}  // namespace nvfp4
