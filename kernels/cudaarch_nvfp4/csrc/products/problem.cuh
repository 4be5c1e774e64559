// Describes a product, and gives each thread block its share. All the product kernels use this.
//
// A product is out[batch, rows] = x[batch, cols] * weights[rows, cols]^T + bias[rows]. So "rows" are always
// those of the weights, and the rows of x are "tokens". The weights are the tensor cores' first operand.
#pragma once

#include <stdint.h>

#include "../common.cuh"
#include "../layout.cuh"

namespace nvfp4 {

// _products/launches.py packs these fields in this order.
struct Sizes {
  Layout layout;
  uint32_t batch, rows, cols;
  // This many thread blocks share each tile of the result, and each sums up to `split_cols` columns.
  uint32_t splits, split_cols;
  // The result has this many tiles along each side.
  uint32_t batch_tiles, row_tiles;
  // Tiles that run at the same time should share both their weights and their tokens in L2. So a grid goes
  // through all the weights for a band of this many batch tiles, and then takes the next band.
  uint32_t band_tiles;
};

// `cols` must be below 2^24, and a multiple of 32, or of 64 with row-major scales. `x`, `data` and `scales`
// must be aligned to 16 bytes, and `out` to 8.
struct Arrays {
  uint16_t* out;
  const uint16_t* x;
  // This may be null.
  const uint16_t* bias;
  const uint8_t* data;
  const uint8_t* scales;
  const float* global_scale;
  // If this is null, the splits of a tile form a cluster. Otherwise each writes its float32 result to
  // [splits, batch, rows padded to 4] here, and add_splits.cu finishes the product.
  float* partials;
};

// One tile of the result, and the columns that one thread block sums for it.
struct Share {
  uint32_t batch_tile, row_tile, split, first_col, end_col;

  __device__ __forceinline__ Share(uint32_t batch_tile, uint32_t row_tile, uint32_t split, const Sizes& sizes)
      : batch_tile(batch_tile),
        row_tile(row_tile),
        split(split),
        first_col(split * sizes.split_cols),
        end_col(min(first_col + sizes.split_cols, sizes.cols)) {}

  // The last band of a grid may have room for more tiles than are left.
  __device__ bool is_spare(const Sizes& sizes) const { return batch_tile >= sizes.batch_tiles; }
};

}  // namespace nvfp4
