// Loads blocks of 16 values, and stores their codes and scales. quantize.cu and search.cu share this.
#pragma once

#include "common.cuh"
#include "e2m1.cuh"
#include "exact.cuh"
#include "floats.cuh"
#include "global_scale.cuh"
#include "layout.cuh"

namespace nvfp4 {

// A thread block may also search for the global scale, which needs this many threads.
constexpr int kThreads = kScaleThreads;

template <class T>
struct Block {
  static constexpr int kWords = kBlock / T::kPerWord;
  static_assert(kWords % 4 == 0, "a block is loaded as whole 16-byte vectors");
  uint32_t words[kWords];

  __device__ void load_vectors(const typename T::Bits* source) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 v = __ldg(reinterpret_cast<const uint4*>(source) + i / 4);
      words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
    }
  }

  __device__ void load_elements(const typename T::Bits* source, uint64_t stride) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = __ldg(source + i * T::kPerWord * stride);
      if constexpr (T::kPerWord == 2) words[i] |= uint32_t{__ldg(source + (2 * i + 1) * stride)} << 16;
    }
  }

  __device__ uint32_t largest_key(uint32_t key, uint32_t offset) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) key = max_key<T>(key, words[i], offset);
    return key;
  }

  __device__ float amax() const { return key_magnitude<T>(largest_key(0, 0)); }

  __device__ float value(int i) const { return T::unpack(words[i / T::kPerWord], i % T::kPerWord); }

  __device__ uint32_t encode(int first, float factor) const {
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = exact::multiply(value(first + i), factor);
    return encode_e2m1(scaled);
  }
};

// A walk assigns blocks to threads. Its `index` is past the last block if a thread has nothing to do.
// RowWalk numbers the blocks straight across the ends of rows, so that any shape fills the GPU.
template <int BlocksPerThread>
struct RowWalk {
  static constexpr int kBlocks = BlocksPerThread;

  static __device__ uint64_t index(const Layout&, uint32_t thread_block, int i) {
    return uint64_t{thread_block} * (kThreads * kBlocks) + threadIdx.x + i * kThreads;
  }

  template <class T>
  static __device__ void load(Block<T>& block, const typename T::Bits* x, const Layout&, uint64_t index) {
    x += index * kBlock;
    const bool is_aligned = reinterpret_cast<uintptr_t>(x) % sizeof(uint4) == 0;
    is_aligned ? block.load_vectors(x) : block.load_elements(x, 1);
  }
};

// ColumnWalk is for a transposed input. A warp's lanes take adjacent rows, so that their loads coalesce,
// and a thread block's warps take adjacent columns.
struct ColumnWalk {
  static constexpr int kBlocks = 1, kCols = kThreads / kWarp;
  static_assert(kCols * kWarp == kThreads, "each column gets one whole warp");

  static __device__ uint64_t index(const Layout& layout, uint32_t thread_block, int) {
    const uint32_t thread_blocks_down = max(ceil_div(layout.rows, kWarp), uint64_t{1});
    const uint64_t row = uint64_t{thread_block % thread_blocks_down} * kWarp + threadIdx.x % kWarp;
    const uint64_t col = uint64_t{thread_block / thread_blocks_down} * kCols + threadIdx.x / kWarp;
    return col < layout.cols ? row * layout.cols + col : UINT64_MAX;
  }

  template <class T>
  static __device__ void load(Block<T>& block, const typename T::Bits* x, const Layout& layout,
                              uint64_t index) {
    const Position at = layout.position(index);
    block.load_elements(x + at.col * kBlock * layout.rows + at.row, layout.rows);
  }
};

// Calls `visit` with the number and the index of each block that this thread has.
template <class Walk, class Visit>
__device__ __forceinline__ void for_each_block(const Layout& layout, uint32_t thread_block, Visit visit) {
#pragma unroll
  for (int i = 0; i < Walk::kBlocks; ++i) {
    const uint64_t index = Walk::index(layout, thread_block, i);
    if (index < layout.blocks) visit(i, index);
  }
}

// Swizzled scales are padded to whole tiles. Each thread zeroes one tile's four columns in a padding row.
__device__ inline void clear_padding_rows(uint8_t* scales, const Layout& layout, uint64_t thread) {
  const uint32_t inner = thread % kTileRows;
  const uint64_t tile = thread / kTileRows;
  if (inner < layout.rows % kTileRows || tile >= layout.tiles_across) return;
  const Position at{layout.rows / kTileRows * kTileRows + inner, tile * kTileCols};
  *reinterpret_cast<uint32_t*>(scales + layout.scale_offset(at)) = 0;
}

// A step is the value of the code 1. Values are multiplied by this factor before they are encoded.
__device__ __forceinline__ float factor_for(float step) {
  return exact::same_bits(step, 0) ? 0.0f : exact::min(exact::reciprocal(step), Float32::kMax);
}

struct KeepScale {
  __device__ uint32_t operator()(uint32_t plain, float, float) const { return plain; }
};

// `choose(plain, g, amax)` returns the block's scale byte, given the one that maps its maximum to 6.
template <class T, class Choose = KeepScale>
__device__ __forceinline__ void store(const Block<T>& block, uint64_t index, float given, uint2* data,
                                      uint8_t* scales, const Layout& layout, Choose choose = {}) {
  // The host cannot check a scale in device memory without waiting for the GPU. If the scale is bad, every
  // block that is not all zeros gets a NaN scale.
  const bool usable = is_positive_normal(given);
  const float g = usable ? given : 1.0f;
  const float amax = block.amax();
  const bool encodable = exact::bits_at_most(amax, usable ? Float32::kMax : 0.0f);
  const uint32_t plain = encode_e4m3(exact::min(exact::divide(exact::divide(amax, kE2m1Max), g), kE4m3Max));
  const uint32_t block_scale = choose(plain, g, amax);
  const float factor = factor_for(exact::multiply(g, decode_e4m3(block_scale, 0)));
  const uint2 codes{layout.reorder(block.encode(0, factor)), layout.reorder(block.encode(8, factor))};
  data[index] = encodable ? codes : uint2{0, 0};

  const Position at = layout.position(index);
  uint8_t* target = scales + layout.scale_offset(at);
  *target = encodable ? block_scale : kE4m3Nan;
  if (layout.swizzled && at.col + 1 == layout.cols) {
#pragma unroll
    for (int pad = 1; pad < kTileCols; ++pad) {
      if (at.col % kTileCols + pad < kTileCols) target[pad] = 0;
    }
  }
}

}  // namespace nvfp4
