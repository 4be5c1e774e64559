// Multiplies many tokens by packed weights, or routed tokens by a stack of experts, with mma.sync. It runs on
// every GPU with the `bf16` feature, and each of its shapes fits 99 KB of shared memory.
//
// A thread block's warps share one cp.async pipeline. Each weight belongs to one warp, which decodes it once
// for all the tokens of the tile. A warp works on slices of 64 columns, in which each lane has one block of
// each of its rows. A dot product does not depend on the order of its terms, so the lane gives the tensor
// core those 16 adjacent weights and the same 16 values of x.
#include <stddef.h>

#include "decode.cuh"
#include "epilogue.cuh"
#include "mma.cuh"
#include "tile.cuh"

namespace nvfp4 {

constexpr uint32_t kSliceCols = 4 * kBlock;
static_assert(kSliceCols == kTileCols * kBlock, "a row's scales for one slice are one word in both layouts");

// Rows, Tokens: the size of a thread block's tile of the result.
// ColWarps: the warps that share the columns of each 32 rows. A stage has one slice for each.
// Stages: the depth of the pipeline.
// MinBlocksPerSm: the second argument of __launch_bounds__, which limits the registers of a thread.
template <int Rows, int Tokens, int ColWarps, int Stages, int MinBlocksPerSm>
struct Tiled {
  static constexpr uint32_t kRows = Rows, kTokens = Tokens, kRowWarps = Rows / 32, kColWarps = ColWarps;
  static constexpr uint32_t kStages = Stages, kMinBlocksPerSm = MinBlocksPerSm;
  static constexpr uint32_t kThreads = Rows * ColWarps, kStageCols = ColWarps * kSliceCols;
  // A warp's sums are this many tiles of mma.m16n8k16.
  static constexpr uint32_t kRowTiles = 2, kTokenTiles = Tokens / 8;

  struct Stage {
    uint4 x[Tokens][ColWarps][8];
    uint2 codes[Rows][ColWarps][4];
    uint32_t scales[ColWarps][Rows];
  };

  // The sums take the place of the pipeline, in as few passes as fit there.
  static constexpr uint32_t kPasses = [] {
    uint32_t passes = 1;
    while (kTokenTiles % passes ||
           ColWarps * sizeof(TileSums<Tokens, Rows>) > passes * Stages * sizeof(Stage)) {
      ++passes;
    }
    return passes;
  }();
  union Memory {
    Stage stages[Stages];
    TileSums<Tokens / kPasses, Rows> sums[ColWarps];
  };
  static constexpr int kSharedBytes = sizeof(Memory);

  // These swizzles free the reads of bank conflicts. Each vector stays within its 128-byte line, because a
  // cp.async that scatters further is several times slower.
  static __device__ uint32_t x_slot(uint32_t token, uint32_t vector) { return vector ^ token % 2; }
  static __device__ uint32_t code_slot(uint32_t row, uint32_t slice) {
    return slice ^ row * ColWarps / 4 % ColWarps;
  }
  // A lane has rows r and r + 8 of a 16-row tile, and reads their scales together.
  static __device__ uint32_t scale_slot(uint32_t row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

  static_assert(Rows % 32 == 0 && Tokens % 16 == 0, "a warp has pairs of tiles along both sides");
  static_assert(4 % ColWarps == 0, "a row of a stage is within one 128-byte line");
  static_assert(Stages >= 2, "one stage is filled while another is read");
};

#if CUDAARCH_HAS_BF16

// Issues one thread's copies from global to shared memory. Each call of `fetch` loads the next stage, with
// zeros past the ends.
template <class S>
class StageFetcher {
 public:
  // This needs nothing from memory, so it can run before earlier kernels have finished.
  __device__ __forceinline__ StageFetcher(const Tile<S::kTokens>& tile, const Sizes& sizes)
      : sizes(sizes), cols_left(tile.share.end_col - tile.share.first_col) {
    // A thread whose row is past the end reads the last one instead, and its sums are not stored.
    const uint32_t first_row = tile.share.row_tile * S::kRows, first_col = tile.share.first_col;
    const auto row = [&](uint32_t index) { return min(first_row + index, sizes.rows - 1); };
    codes = reinterpret_cast<const uint4*>(tile.arrays.data) + first_col / 32;
#pragma unroll
    for (uint32_t i = 0; i < Codes::kCopies; ++i) {
      code_vectors[i] = computed_once(row(Codes::row(i)) * (sizes.cols / 32) + Codes::vector());
    }
    // Each thread copies the scales of one row and one slice.
    scale_col = computed_once(threadIdx.x / S::kRows * kSliceCols);
    scales =
        tile.arrays.scales + sizes.layout.scale_offset(row(threadIdx.x % S::kRows), first_col + scale_col);
    code_col = computed_once(Codes::vector() * 32), x_col = computed_once(X::vector() * 8);
    using Stage = typename S::Stage;
    const uint32_t code_slice = S::code_slot(Codes::row(0), Codes::vector() / 2);
    code_target = computed_once(offsetof(Stage, codes) +
                                ((Codes::row(0) * S::kColWarps + code_slice) * 2 + Codes::vector() % 2) * 16);
    scale_target = computed_once(offsetof(Stage, scales) + S::scale_slot(threadIdx.x) * 4);
    x_target = computed_once(S::x_slot(X::row(0), threadIdx.x) * 16);
  }

  __device__ __forceinline__ void prefetch() const {
    if (cols_left < static_cast<int>(S::kStageCols)) return;
#pragma unroll
    for (uint32_t vector : code_vectors) prefetch_to_l2(codes + vector);
    prefetch_to_l2(scales);
  }

  __device__ __forceinline__ void aim(const Tile<S::kTokens>& tile, const Stack& stack) {
    cols_left = tile.share.end_col - tile.share.first_col;
    codes += tile.code_offset(sizes) / 16, scales += tile.scale_offset(stack);
    tokens_left = computed_once(tile.tokens - X::row(0));
    x = reinterpret_cast<const uint4*>(tile.arrays.x + tile.share.first_col);
#pragma unroll
    for (uint32_t i = 0; i < X::kCopies; ++i) {
      x_vectors[i] = tile.x_row(min(X::row(i), tile.tokens - 1)) * (sizes.cols / 8) + X::vector();
    }
  }

  __device__ __forceinline__ void fetch(uint32_t stage) {
#pragma unroll
    for (uint32_t i = 0; i < Codes::kCopies; ++i) {
      copy_vector(stage + code_target + i * S::kThreads * 16, codes + code_vectors[i], code_col < cols_left);
    }
    // The padding of the scales may hold anything, even NaN, so it is not copied.
    copy_word(stage + scale_target, scales, min(max((cols_left - scale_col) / kBlock, 0), 4));
    const int tokens = x_col < cols_left ? tokens_left : 0;
#pragma unroll
    for (int i = 0; i < X::kCopies; ++i) {
      copy_vector(stage + x_target + i * S::kThreads * 16, x + x_vectors[i],
                  i * int{X::kRowsAtOnce} < tokens);
    }
    codes += S::kStageCols / 32, scales += sizes.layout.col_offset(S::kStageCols / kBlock);
    x += S::kStageCols / 8, cols_left -= S::kStageCols;
    end_copy_group();
  }

 private:
  // Shares `Rows` rows of `Vectors` vectors among the threads, so that neighbours copy adjacent vectors.
  template <uint32_t Rows, uint32_t Vectors>
  struct Walk {
    static constexpr uint32_t kRowsAtOnce = S::kThreads / Vectors, kCopies = Rows / kRowsAtOnce;
    static_assert(kCopies * S::kThreads == Rows * Vectors, "every thread makes the same number of copies");
    static_assert(kRowsAtOnce % 4 == 0, "all of a thread's rows have the same swizzle");
    static __device__ uint32_t vector() { return threadIdx.x % Vectors; }
    static __device__ uint32_t row(uint32_t i) { return threadIdx.x / Vectors + i * kRowsAtOnce; }
  };
  using Codes = Walk<S::kRows, S::kColWarps * 2>;
  using X = Walk<S::kTokens, S::kColWarps * 8>;

  const Sizes& sizes;
  int cols_left, tokens_left, code_col, scale_col, x_col;
  const uint4 *codes, *x;
  const uint8_t* scales;
  uint32_t code_vectors[Codes::kCopies], x_vectors[X::kCopies];
  // These are where the thread's first copy of each kind lies in a stage.
  uint32_t code_target, scale_target, x_target;
};

// Reads and multiplies one warp's slice of each stage.
template <class T, class S>
class Slice {
 public:
  // These are the first operands of four steps of mma, for each tile of 16 rows.
  using Weights = uint32_t[S::kRowTiles][4][4];

  __device__ __forceinline__ Slice(uint32_t slice, uint32_t first_row) {
    using Stage = typename S::Stage;
    const uint32_t quad = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
    const uint32_t code_slice = (first_row + quad) * S::kColWarps + S::code_slot(quad, slice);
    codes = computed_once(offsetof(Stage, codes) + (code_slice * 4 + member) * 8);
    scales = computed_once(offsetof(Stage, scales) + (slice * S::kRows + first_row + quad * 2) * 4);
    own_scales = computed_once(0x40 + member * 0x11);
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i) {
      x[i] = computed_once(((quad * S::kColWarps + slice) * 8 + S::x_slot(quad, member * 2 + i)) * 16);
    }
  }

  __device__ __forceinline__ void decode(Weights& weights, const uint8_t* stage, bool hi_first) const {
#pragma unroll
    for (uint32_t tile = 0; tile < S::kRowTiles; ++tile) {
      const uint2 words = *reinterpret_cast<const uint2*>(stage + scales + tile * 16 * 4);
      const uint32_t raised = raise_scales<T>(permute_bytes(words.x, words.y, own_scales));
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        const uint32_t row = tile * 16 + half * 8;
        uint32_t pairs[8];
        spread_bytes<T>(pairs, *reinterpret_cast<const uint2*>(stage + codes + row * S::kStageCols / 2),
                        hi_first);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          weights[tile][i / 2][i % 2 * 2 + half] = multiply_pairs<T>(pairs[i], repeat_half(raised, half));
        }
      }
    }
  }

  __device__ __forceinline__ void multiply(float (&sums)[S::kRowTiles][S::kTokenTiles][4],
                                           const Weights& weights, const uint8_t* stage) const {
    // An mma waits for the one before it on the same sums, so those of two token tiles take turns.
#pragma unroll
    for (uint32_t pair = 0; pair < S::kTokenTiles; ++pair) {
      const uint32_t vector = pair / (S::kTokenTiles / 2), first = pair % (S::kTokenTiles / 2) * 2;
      uint4 values[2];
#pragma unroll
      for (uint32_t i = 0; i < 2; ++i) {
        values[i] = *reinterpret_cast<const uint4*>(stage + x[vector] + (first + i) * 8 * S::kStageCols * 2);
      }
#pragma unroll
      for (uint32_t each = 0; each < 4 * S::kRowTiles; ++each) {
        const uint32_t tile = each % S::kRowTiles, i = each / S::kRowTiles % 2,
                       step = each / S::kRowTiles / 2;
        mma<T>(sums[tile][first + i], weights[tile][vector * 2 + step], step ? values[i].z : values[i].x,
               step ? values[i].w : values[i].y);
      }
    }
  }

 private:
  // These are the lane's offsets in a stage, and the selector of its scales.
  uint32_t codes, scales, x[2], own_scales;
};

// The launch reads SharedBytes from the kernel's name.
template <class T, class S, int SharedBytes = S::kSharedBytes>
__global__ void __launch_bounds__(S::kThreads, S::kMinBlocksPerSm)
    tiled(const Arrays arrays, const Routes routes, const Sizes sizes, const Stack stack) {
  auto& memory = shared_memory<typename S::Memory>();
  // The shuffle shows the compiler that a warp's lanes branch together.
  const uint32_t warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
  const uint32_t first_row = warp % S::kRowWarps * S::kRowTiles * 16, col_warp = warp / S::kRowWarps;
  const Slice<T, S> slice(col_warp, first_row);
  Tile<S::kTokens> tile(arrays, own_share(sizes), sizes);
  const Share& share = tile.share;
  if (share.is_spare(sizes)) return;
  StageFetcher<S> fetcher(tile, sizes);
  if (!stack.experts) fetcher.prefetch();
  wait_for_earlier_kernels();
  if (stack.experts && !tile.follow_groups(routes.groups, stack, sizes)) return;
  fetcher.aim(tile, stack);
#pragma unroll 1
  for (uint32_t i = 0; i < S::kStages - 1; ++i) fetcher.fetch(shared_address(&memory.stages[i]));

  float sums[S::kRowTiles][S::kTokenTiles][4] = {};
  uint32_t turn = 0, last_turn = S::kStages - 1;
#pragma unroll 1
  for (uint32_t col = share.first_col; col < share.end_col; col += S::kStageCols) {
    wait_for_copies<S::kStages - 2>();
    // After this every warp can read the next stage, and has finished with the last.
    __syncthreads();
    const auto* const stage = reinterpret_cast<const uint8_t*>(&memory.stages[turn]);
    typename Slice<T, S>::Weights weights;
    slice.decode(weights, stage, sizes.layout.hi_first);
    fetcher.fetch(shared_address(&memory.stages[last_turn]));
    slice.multiply(sums, weights, stage);
    last_turn = turn, turn = turn + 1 == S::kStages ? 0 : turn + 1;
  }
  let_next_kernel_start();
  // The last copies are still writing zeros where the sums will go.
  wait_for_copies<0>();

  using TileEpilogue = Epilogue<T, S::kRows, S::kTokens / S::kPasses, S::kThreads>;
  const TileEpilogue epilogue(tile.arrays, sizes, share.split,
                              share.row_tile * S::kRows + TileEpilogue::first_slot());
  const uint32_t quad = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
  constexpr uint32_t kPassTiles = S::kTokenTiles / S::kPasses, kPassTokens = kPassTiles * 8;
#pragma unroll
  for (uint32_t pass = 0; pass < S::kPasses; ++pass) {
    const uint32_t done = pass * kPassTokens;
    if (done >= tile.tokens) break;
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < S::kRowTiles * kPassTiles * 4; ++i) {
      const uint32_t row_tile = i / 4 / kPassTiles, token_tile = i / 4 % kPassTiles, part = i % 4;
      const uint32_t row = first_row + row_tile * 16 + part / 2 * 8 + quad;
      memory.sums[col_warp][token_tile * 8 + member * 2 + part % 2][row] =
          sums[row_tile][pass * kPassTiles + token_tile][part];
    }
    epilogue.template finish<S::kColWarps>(
        min(kPassTokens, tile.tokens - done), [&](int part) { return memory.sums[part]; },
        [&](uint32_t index) { return tile.out_row(done + index); });
  }
}

#define NVFP4_INSTANTIATE_TILED(...) NVFP4_INSTANTIATE_16_BIT(tiled, Tiled<__VA_ARGS__>)

NVFP4_INSTANTIATE_TILED(64, 32, 2, 3, 2);
NVFP4_INSTANTIATE_TILED(128, 48, 1, 4, 2);
NVFP4_INSTANTIATE_TILED(128, 64, 2, 3, 1);
NVFP4_INSTANTIATE_TILED(128, 96, 1, 2, 2);
NVFP4_INSTANTIATE_TILED(128, 128, 1, 2, 2);

#endif

}  // namespace nvfp4
