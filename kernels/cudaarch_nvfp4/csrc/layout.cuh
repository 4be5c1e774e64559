// Computes where a block's codes and scale are stored.
//
// In these sources a "block" is always the 16 values that share a scale. CUDA's is a "thread block".
#pragma once

#include <stdint.h>

#include "common.cuh"

namespace nvfp4 {

constexpr int kBlock = 16;
constexpr float kE2m1Max = 6.0f;

// Swizzled scales are stored in tiles of 128 rows and 4 columns.
constexpr int kTileRows = 128;
constexpr int kTileCols = 4;
static_assert(kTileRows == 4 * 32 && kTileCols == 4, "offset_in_tile interleaves four bands of 32 rows");

struct Position {
  uint64_t row, col;
};

// The shape and format of a quantized matrix. `cols` counts blocks, not values. _format/matrix.py packs these
// fields in this order.
struct Layout {
  uint64_t rows, cols, blocks;
  uint64_t tiles_across;
  // This is 2^64 / cols. A 64-bit division would cost more than converting a whole block.
  uint64_t reciprocal;
  bool hi_first, swizzled;

  __device__ Position position(uint64_t block) const {
    // The estimate of the row is either exact or one too small.
    const uint64_t row = __umul64hi(block, reciprocal);
    const uint64_t col = block - row * cols;
    return col < cols ? Position{row, col} : Position{row + 1, col - cols};
  }

  // A scale's offset is the sum of a part for its row and a part for its column.
  __device__ uint64_t row_offset(uint64_t row) const {
    if (!swizzled) return row * cols;
    return row / kTileRows * tiles_across * (kTileRows * kTileCols) + offset_in_tile(row % kTileRows);
  }

  static __device__ uint32_t offset_in_tile(uint32_t row) { return row % 32 * 16 + row / 32 * 4; }

  __device__ uint64_t col_offset(uint64_t col) const {
    return swizzled ? col / kTileCols * (kTileRows * kTileCols) + col % kTileCols : col;
  }

  __device__ uint64_t scale_offset(Position at) const { return row_offset(at.row) + col_offset(at.col); }

  // This is the same in 32-bit steps, for a value's column that is a multiple of 64, and fewer than 2^32
  // blocks.
  __device__ uint64_t scale_offset(uint32_t row, uint32_t col) const {
    const uint32_t across = swizzled ? tiles_across : cols;
    return swizzled
               ? uint64_t{row / kTileRows * across + col / (kTileCols * kBlock)} * (kTileRows * kTileCols) +
                     offset_in_tile(row % kTileRows)
               : row * across + col / kBlock;
  }

  // This is the distance between the scales of adjacent rows, within one band of 32.
  __device__ uint32_t row_step() const { return swizzled ? offset_in_tile(1) : cols; }

  // Turns stored nibble order into low-first order, and back.
  __device__ uint32_t reorder(uint32_t word) const {
    return hi_first ? (word << 4 & 0xF0F0F0F0u) | (word >> 4 & 0x0F0F0F0Fu) : word;
  }
};

}  // namespace nvfp4
