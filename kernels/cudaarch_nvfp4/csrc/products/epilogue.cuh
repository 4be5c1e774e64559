// Turns a thread block's float32 sums into its part of the result. Sums from several warps and thread blocks
// are always added in the same order, so every run gives the same bits.
#pragma once

#include <stdint.h>

#include "../exact.cuh"
#include "decode.cuh"
#include "four_rows.cuh"
#include "grid.cuh"
#include "problem.cuh"

namespace nvfp4 {

// Applies the global scale and the bias to `Width` adjacent rows, and stores them for one token at a time.
template <class T, int Width>
class Writer {
 public:
  // If this is made before the main loop, that hides the latency of these loads.
  __device__ __forceinline__ Writer(const Arrays& arrays, const Sizes& sizes, uint32_t row, bool adds_bias)
      : out(arrays.out + row), rows(sizes.rows), row(row), g(arrays.global_scale ? *arrays.global_scale : 0) {
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      bias[i] = arrays.bias && adds_bias && row + i < rows ? arrays.bias[row + i] : 0;
    }
  }

  __device__ __forceinline__ void store(uint32_t token, const float (&sums)[4]) const {
    store_rows(out + uint64_t{token} * rows, {rounded(sums, 0), rounded(sums, 1)}, row, rows);
  }

  // The rows must be even in number. A branch around this store would cost more than the store.
  __device__ __forceinline__ void store(uint32_t token, const float (&sums)[2], bool has_token) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(
                     out + uint64_t{token} * rows),
                 "r"(rounded(sums, 0)), "r"(uint32_t{has_token && row < rows})
                 : "memory");
  }

  __device__ __forceinline__ void store_partial(float* partials, uint64_t token,
                                                const float (&sums)[4]) const {
    if (row >= rows) return;
    reinterpret_cast<float4*>(partials)[token * ceil_div(rows, 4) + row / 4] = {
        scaled(sums, 0), scaled(sums, 1), scaled(sums, 2), scaled(sums, 3)};
  }

 private:
  __device__ __forceinline__ float scaled(const float (&sums)[Width], int i) const {
    return exact::multiply_add(exact::multiply(sums[i], kSumGain<T>), g, T::unpack(bias[i], 0));
  }

  __device__ __forceinline__ uint32_t rounded(const float (&sums)[Width], int pair) const {
    const float values[2] = {scaled(sums, pair * 2), scaled(sums, pair * 2 + 1)};
    return T::pack(values);
  }

  uint16_t* out;
  uint32_t rows, row;
  float g;
  uint16_t bias[Width];
};

// A tile's sums in shared memory. The padding puts the lanes of a warp in different banks.
template <int Tokens, int Rows>
using TileSums = float[Tokens][Rows + 4];

// Each of `Threads` threads takes four adjacent rows of a tile, for some of its tokens.
template <class T, int Rows, int Tokens, int Threads>
class Epilogue {
 public:
  static __device__ uint32_t first_slot() { return threadIdx.x % kThreadsPerToken * 4; }

  // `row` is the row of the weights that the tile has at `first_slot()`.
  __device__ __forceinline__ Epilogue(const Arrays& arrays, const Sizes& sizes, uint32_t split, uint32_t row)
      : writer(arrays, sizes, row, !arrays.partials || split == 0),
        partials(arrays.partials),
        sizes(sizes),
        split(split) {}

  // Adds up `Parts` sets of sums, and those of the rest of the cluster, and stores the first `tokens` of
  // them. `sums_of(part)` returns a set, and `token_at(index)` gives a token's row in the result.
  template <int Parts, class SumsOf, class TokenAt>
  __device__ __forceinline__ void finish(uint32_t tokens, SumsOf sums_of, TokenAt token_at) const {
    const bool is_cluster = CUDAARCH_HAS_CLUSTERS && sizes.splits > 1 && !partials;
    const uint32_t ranks = is_cluster ? sizes.splits : 1, rank = is_cluster ? split : 0;
    is_cluster ? sync_cluster() : sync_threads<Threads>();
    const uint32_t stride = Threads / kThreadsPerToken * ranks;
#pragma unroll 1
    for (uint32_t first = threadIdx.x / kThreadsPerToken * ranks + rank; first < tokens;
         first += kAtOnce * stride) {
      float totals[kAtOnce][4] = {};
      const auto own = [&](uint32_t i, int part) { return &sums_of(part)[first + i * stride][first_slot()]; };
      const auto has = [&](uint32_t i) { return i == 0 || first + i * stride < tokens; };
      // Reads from other multiprocessors are slow, so up to eight are in flight at once.
      constexpr uint32_t kRanks = kAtOnce * Parts > 4 ? 1 : 2, kReads = kRanks * Parts * kAtOnce;
#pragma unroll 1
      for (uint32_t first_rank = 0; first_rank < ranks; first_rank += kRanks) {
        float4 read[kReads] = {};
#pragma unroll
        for (uint32_t each = 0; each < kReads; ++each) {
          const uint32_t i = each % kAtOnce, part = each / kAtOnce % Parts;
          const uint32_t from = first_rank + each / kAtOnce / Parts;
          if (!has(i) || from >= ranks) continue;
          read[each] = is_cluster ? read_from_cluster(own(i, part), from)
                                  : *reinterpret_cast<const float4*>(own(i, part));
        }
#pragma unroll
        for (uint32_t each = 0; each < kReads; ++each) add_to(totals[each % kAtOnce], read[each]);
      }
#pragma unroll
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        if (!has(i)) break;
        const uint32_t token = token_at(first + i * stride);
        if (partials) {
          writer.store_partial(partials, uint64_t{split} * sizes.batch + token, totals[i]);
        } else {
          writer.store(token, totals[i]);
        }
      }
    }
    // A thread block's shared memory must outlast the reads of the others.
    if (is_cluster) sync_cluster_relaxed();
  }

 private:
  static constexpr uint32_t kThreadsPerToken = Rows / 4;
  static_assert(Threads % kThreadsPerToken == 0, "a thread must keep the same four rows for every token");

  // A thread works on several of its tokens at once, if it has enough to share with another thread block.
  static constexpr uint32_t kTokensEach = Tokens * kThreadsPerToken / Threads;
  static constexpr uint32_t kAtOnce = kTokensEach >= 8 ? 4 : kTokensEach >= 4 ? 2 : 1;

  Writer<T, 4> writer;
  float* partials;
  const Sizes& sizes;
  uint32_t split;
};

}  // namespace nvfp4
