// Multiplies a few tokens by packed weights, with mma.sync.
//
// The weights are the 16-row operand of mma.m16n8k16, and x is the 8-column operand. A thread block owns a
// few tiles of 16 weight rows. Its warps share its columns in slices of 128 columns, and add their sums
// at the end. Each warp has its own cp.async pipeline, in which one stage holds one slice.
//
// A dot product does not depend on the order of its terms. So each lane gives the tensor core the 32
// adjacent weights that it loaded, and the values of x are permuted to match.
#include <stddef.h>

#include "decode.cuh"
#include "epilogue.cuh"
#include "mma.cuh"
#include "tile.cuh"

namespace nvfp4 {

// A lane loads 16 bytes of each weight row, which are 32 columns, and four lanes share a row.
constexpr uint32_t kLaneCols = 32;
constexpr uint32_t kStageCols = 4 * kLaneCols;
// A stage holds this many 16-byte vectors of each row of x.
constexpr uint32_t kStageVectors = kStageCols / 8;
static_assert(kLaneCols == 2 * kBlock, "a lane reads its two scales as one 16-bit word");

// Rows, Tokens: the size of a thread block's tile of the result.
// Warps: the warps in a thread block, which share its columns.
// Stages: the depth of each warp's cp.async pipeline.
// MinBlocksPerSm: the second argument of __launch_bounds__, which limits the registers of a thread.
template <int Rows, int Tokens, int Warps, int Stages, int MinBlocksPerSm>
struct FewRows {
  static constexpr int kTiles = Rows / 16, kTokenTiles = Tokens / 8, kWarps = Warps, kStages = Stages;
  static constexpr int kMinBlocksPerSm = MinBlocksPerSm;
  static constexpr uint32_t kRows = Rows, kTokens = Tokens, kThreads = Warps * kWarp;

  struct Stage {
    uint4 x[kTokens * kStageVectors];
    uint4 codes[kTiles][2][kWarp];
    uint16_t scales[kTiles][2][kWarp];
  };
  union WarpMemory {
    Stage stages[Stages];
    TileSums<Tokens, Rows> sums;
  };
  static constexpr int kSharedBytes = Warps * sizeof(WarpMemory);

  static_assert(kTileRows % kRows == 0, "whole thread blocks must cover a swizzle tile's 128 rows");
  static_assert(kThreads <= 1024, "a thread block has at most 1024 threads");
  static_assert(Stages >= 1, "the pipeline needs a stage");
};

#if CUDAARCH_HAS_BF16

// Maps row `slot` of a 16-row tile to a weight row. A tile takes four rows from each 32-row band of the
// swizzled layout, because the scales of those 16 rows are adjacent in memory.
__device__ uint32_t weight_row(uint32_t tile, uint32_t slot) {
  return tile / 8 * kTileRows + tile % 8 * 4 + slot % 4 + slot / 4 * 32;
}

// Swizzles the vectors of x within a stage, so that reading them has no bank conflicts. Each vector stays
// within its 128-byte line, because a cp.async that scatters further is several times slower.
__device__ uint32_t x_slot(uint32_t row, uint32_t vector) {
  return row * kStageVectors + (vector ^ (vector / 8 * 2) ^ (row % 2));
}

__device__ __forceinline__ uint32_t word_of(uint4 v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// For one tile and one stage, a lane holds two blocks from each of two rows.
struct Weights {
  uint4 codes[2];
  uint16_t scales[2];
};

template <class T, int TokenTiles>
__device__ __forceinline__ void accumulate(float (&sums)[TokenTiles][4], const Weights& weights,
                                           const uint4 (&x)[TokenTiles][4]) {
  const uint32_t raised[2] = {raise_scales<T>(weights.scales[0]), raise_scales<T>(weights.scales[1])};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    uint32_t a[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 pairs = spread<T>(word_of(weights.codes[half], word));
      const uint32_t scale = repeat_half(raised[half], word / 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i / 2][i % 2 * 2 + half] = multiply_pairs<T>(word_of(pairs, i), scale);
    }
#pragma unroll
    for (int b = 0; b < TokenTiles; ++b) mma<T>(sums[b], a[0], x[b][word].x, x[b][word].y);
#pragma unroll
    for (int b = 0; b < TokenTiles; ++b) mma<T>(sums[b], a[1], x[b][word].z, x[b][word].w);
  }
}

// Permutes eight values of x into the order in which `spread` returns the weights.
__device__ __forceinline__ uint4 pair_up(uint4 v, bool hi_first) {
  const uint32_t low = hi_first ? 0x7632 : 0x5410, high = low ^ 0x2222;
  return {__byte_perm(v.x, v.z, low), __byte_perm(v.x, v.z, high), __byte_perm(v.y, v.w, low),
          __byte_perm(v.y, v.w, high)};
}

// Issues one lane's copies from global to shared memory. Each call of `fetch` loads the warp's next slice.
template <class S>
class Fetcher {
 public:
  // This needs nothing from memory, so it can run before earlier kernels have finished.
  __device__ __forceinline__ Fetcher(const Tile<S::kTokens>& tile, const Sizes& sizes, uint32_t first_col)
      : sizes(sizes), first_col(first_col) {
    const uint32_t first_tile = tile.share.row_tile * S::kTiles;
    const uint32_t code_row = weight_row(first_tile, lane() / 4);
    const uint32_t scale_row = weight_row(first_tile, lane() / 2);
    code_rows_left = computed_once(sizes.rows - code_row);
    scale_rows_left = computed_once(sizes.rows - scale_row);
    codes = tile.arrays.data + uint64_t{code_row} * (sizes.cols / 2) + (first_col + code_col()) / 2;
    scales = tile.arrays.scales + sizes.layout.scale_offset(scale_row, first_col + scale_col());
    x_target = computed_once(x_slot(x_token(), lane() % 8) * 16);
    aim_at_tokens(tile);
  }

  // Asks L2 for the first stage. Asking for more only gets in the way of the kernel that is still running.
  __device__ __forceinline__ void prefetch() const {
    const auto ask = [](int, const uint8_t* source, bool present) {
      if (present) prefetch_to_l2(source);
    };
    for_each_copy(ask, ask);
  }

  __device__ __forceinline__ void move_to_expert(const Tile<S::kTokens>& tile, const Stack& stack) {
    codes += tile.code_offset(sizes), scales += tile.scale_offset(stack);
    aim_at_tokens(tile);
  }

  __device__ __forceinline__ void aim_at_tokens(const Tile<S::kTokens>& tile) {
    cols_left = tile.share.end_col - first_col;
#pragma unroll
    for (uint32_t i = 0; i < kXCopies; ++i) {
      has_token[i] = i * 4 + x_token() < tile.tokens;
      const uint64_t row = has_token[i] ? tile.x_row(i * 4 + x_token()) : 0;
      x[i] = tile.arrays.x + row * sizes.cols + (first_col + x_col());
    }
  }

  __device__ __forceinline__ void fetch(uint32_t stage) {
    using Stage = typename S::Stage;
    if (cols_left > 0) {
      for_each_copy(
          [&](int i, const uint8_t* source, bool present) {
            copy_vector(stage + offsetof(Stage, codes) + (i * kWarp + lane()) * 16, source, present);
          },
          [&](int i, const uint8_t* source, bool present) {
            copy_word(stage + offsetof(Stage, scales) + (i * kWarp + lane()) * 4, source, present ? 4 : 0);
          });
      // What the stage holds for an absent token reaches only that token's sums, which are not stored.
#pragma unroll
      for (uint32_t i = 0; i < kXCopies; ++i) {
#pragma unroll
        for (int line = 0; line < 2; ++line) {
          const uint32_t target = stage + (x_target ^ x_slot(0, line * 8) * 16) + i * 4 * kStageCols * 2;
          if (has_token[i]) copy_vector(target, x[i] + line * 64, x_col() < cols_left - line * 64);
        }
        x[i] += kStride;
      }
      codes += kStride / 2, scales += sizes.layout.col_offset(kStride / kBlock), cols_left -= kStride;
    }
    end_copy_group();
  }

 private:
  static constexpr int kStride = S::kWarps * kStageCols;
  // A warp copies 128 bytes of four tokens at a time.
  static constexpr uint32_t kXCopies = S::kTokens / 4;
  static __device__ uint32_t lane() { return threadIdx.x % kWarp; }
  static __device__ int code_col() { return lane() % 4 * kLaneCols; }
  static __device__ int scale_col() { return lane() % 2 * (kTileCols * kBlock); }
  static __device__ int x_col() { return lane() % 8 * 8; }
  static __device__ uint32_t x_token() { return lane() / 8; }

  // Calls the two functions with each copy's number and source, and whether that is within the weights.
  template <class OnCodes, class OnScales>
  __device__ __forceinline__ void for_each_copy(OnCodes on_codes, OnScales on_scales) const {
    const int code_rows = code_col() < cols_left ? code_rows_left : 0;
    const int scale_rows = scale_col() < cols_left ? scale_rows_left : 0;
#pragma unroll
    for (int i = 0; i < 2 * S::kTiles; ++i) {
      const int row = weight_row(i / 2, i % 2 * 8);
      on_codes(i, codes + row * (sizes.cols / 2), row < code_rows);
    }
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) {
      const int row = weight_row(i, 0);
      on_scales(i, scales + row * sizes.layout.row_step(), row < scale_rows);
    }
  }

  const Sizes& sizes;
  uint32_t first_col, x_target;
  int cols_left, code_rows_left, scale_rows_left;
  const uint8_t *codes, *scales;
  const uint16_t* x[kXCopies];
  bool has_token[kXCopies];
};

// The launch reads SharedBytes from the kernel's name.
template <class T, class S, int SharedBytes = S::kSharedBytes>
__global__ void __launch_bounds__(S::kThreads, S::kMinBlocksPerSm)
    few_rows(const Arrays arrays, const Routes routes, const Sizes sizes, const Stack stack) {
  auto& memory = shared_memory<typename S::WarpMemory[S::kWarps]>();
  // The shuffle shows the compiler that a warp's lanes branch together.
  const uint32_t warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const uint32_t quad = lane / 4, member = lane % 4;
  Tile<S::kTokens> tile(arrays, own_share(sizes), sizes);
  const Share& share = tile.share;
  if (share.is_spare(sizes)) return;
  const auto row_at = [&](uint32_t slot) {
    return weight_row(share.row_tile * S::kTiles + slot / 16, slot % 16);
  };
  const uint32_t first_col = share.first_col + warp * kStageCols;

  Fetcher<S> fetcher(tile, sizes, first_col);
  uint32_t x_offsets[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) x_offsets[i] = computed_once(x_slot(quad, member * 4 + i) * 16);
  if (!stack.experts) fetcher.prefetch();
  wait_for_earlier_kernels();
  if (stack.experts) {
    if (!(routes.groups ? tile.follow_groups(routes.groups, stack, sizes)
                        : tile.follow_ids(routes.ids, stack, sizes)))
      return;
    fetcher.move_to_expert(tile, stack);
  }
#pragma unroll
  for (auto& stage : memory[warp].stages) fetcher.fetch(shared_address(&stage));

  using TileEpilogue = Epilogue<T, S::kRows, S::kTokens, S::kThreads>;
  const TileEpilogue epilogue(tile.arrays, sizes, share.split, row_at(TileEpilogue::first_slot()));
  float sums[S::kTiles][S::kTokenTiles][4] = {};
  uint32_t turn = 0;
#pragma unroll 1
  for (uint32_t col = first_col; col < share.end_col; col += S::kWarps * kStageCols) {
    auto& stage = memory[warp].stages[turn];
    turn = (turn + 1) % S::kStages;
    wait_for_copies<S::kStages - 1>();
    __syncwarp();
    uint4 x[S::kTokenTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * S::kTokenTiles; ++i) {
      const auto* const tokens = reinterpret_cast<const uint8_t*>(&stage.x[i / 4 * 8 * kStageVectors]);
      x[i / 4][i % 4] =
          pair_up(*reinterpret_cast<const uint4*>(tokens + x_offsets[i % 4]), sizes.layout.hi_first);
    }
    Weights weights[S::kTiles];
    // The scales' padding may hold anything, even NaN, so it is replaced with zero.
    const bool inside = col + member * kLaneCols < share.end_col;
#pragma unroll
    for (int i = 0; i < 2 * S::kTiles; ++i) {
      weights[i / 2].codes[i % 2] = stage.codes[i / 2][i % 2][lane];
      weights[i / 2].scales[i % 2] = inside ? stage.scales[i / 2][i % 2][lane] : 0;
    }
    __syncwarp();
    fetcher.fetch(shared_address(&stage));
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) accumulate<T>(sums[i], weights[i], x);
  }
  let_next_kernel_start();

#pragma unroll
  for (int i = 0; i < S::kTiles * S::kTokenTiles * 4; ++i) {
    const int row_tile = i / 4 / S::kTokenTiles, b = i / 4 % S::kTokenTiles, part = i % 4;
    memory[warp].sums[b * 8 + member * 2 + part % 2][row_tile * 16 + quad + part / 2 * 8] =
        sums[row_tile][b][part];
  }
  epilogue.template finish<S::kWarps>(
      tile.tokens, [&](int part) { return memory[part].sums; },
      [&](uint32_t index) { return tile.out_row(index); });
}

#define NVFP4_INSTANTIATE_FEW_ROWS(...) NVFP4_INSTANTIATE_16_BIT(few_rows, FewRows<__VA_ARGS__>)

NVFP4_INSTANTIATE_FEW_ROWS(16, 8, 8, 2, 3);
NVFP4_INSTANTIATE_FEW_ROWS(32, 8, 1, 2, 16);
NVFP4_INSTANTIATE_FEW_ROWS(32, 8, 4, 1, 5);
NVFP4_INSTANTIATE_FEW_ROWS(32, 8, 4, 2, 4);
NVFP4_INSTANTIATE_FEW_ROWS(16, 16, 8, 2, 2);
NVFP4_INSTANTIATE_FEW_ROWS(32, 16, 4, 1, 4);
NVFP4_INSTANTIATE_FEW_ROWS(32, 16, 4, 2, 4);
NVFP4_INSTANTIATE_FEW_ROWS(32, 16, 8, 2, 2);
NVFP4_INSTANTIATE_FEW_ROWS(64, 16, 2, 1, 6);
NVFP4_INSTANTIATE_FEW_ROWS(64, 32, 4, 1, 2);

#endif

}  // namespace nvfp4
