// Multiplies many tokens by packed weights, or sorted tokens by a stack of experts, with wgmma. The scales
// must be swizzled, and the rows even in number.
//
// One thread of the last warpgroup keeps a pipeline of tensor copies full. The other warpgroups decode
// weights into registers, while the tensor cores multiply those that they decoded before. A thread block
// takes tile after tile, so the copies for the next one hide behind the stores of this one.
//
// wgmma reads x from shared memory in its own order, so a lane needs one byte of every word of its rows. The
// four lanes that share a row therefore read the same words, and each picks out its bytes.
#include "decode.cuh"
#include "epilogue.cuh"
#include "tile.cuh"
#include "wgmma.cuh"

namespace nvfp4 {

constexpr uint32_t kWarpgroup = 4 * kWarp;
// A stage has two slices, and a slice of a token is one 128-byte row of the swizzle that wgmma reads.
constexpr uint32_t kSliceCols = 64, kStageCols = 2 * kSliceCols;
constexpr uint32_t kScaleTileBytes = kTileRows * kTileCols;
constexpr uint32_t kRegistersPerSm = 65536, kProducerRegisters = 24, kMostRegisters = 240;

// Rows, Tokens: the size of a thread block's tile of the result.
// Stages: the depth of the pipeline.
// MinBlocksPerSm: the second argument of __launch_bounds__, which limits the registers of a thread.
template <int Rows, int Tokens, int Stages, int MinBlocksPerSm>
struct Hopper {
  static constexpr uint32_t kRows = Rows, kTokens = Tokens, kStages = Stages;
  static constexpr uint32_t kMinBlocksPerSm = MinBlocksPerSm;
  // Each warpgroup of consumers has the 64 rows of one wgmma.
  static constexpr uint32_t kWarpgroups = Rows / 64;
  static constexpr uint32_t kConsumers = kWarpgroups * kWarpgroup, kThreads = kConsumers + kWarpgroup;
  static constexpr uint32_t kScaleTiles = ceil_div(Rows, kTileRows);

  // Registers come in eights. The consumers get those that the producer's warpgroup does not need.
  static constexpr uint32_t kLaunchRegisters = kRegistersPerSm / (kThreads * MinBlocksPerSm) / 8 * 8;
  static constexpr uint32_t kShared =
      ((kWarpgroups + 1) * kLaunchRegisters - kProducerRegisters) / kWarpgroups;
  static constexpr uint32_t kConsumerRegisters = kShared < kMostRegisters ? kShared / 8 * 8 : kMostRegisters;

  struct alignas(1024) Stage {
    uint4 x[2][Tokens][8];
    uint8_t codes[Rows][kStageCols / 2];
    uint8_t scales[kScaleTiles][2][kScaleTileBytes];
  };
  struct Memory {
    union {
      Stage stages[Stages];
      TileSums<Tokens, Rows> sums;
    };
    Barrier filled[Stages], emptied[Stages];
  };
  static constexpr int kSharedBytes = sizeof(Memory);

  static_assert(Rows % 64 == 0 && Rows <= 256 && Tokens <= 256, "a box has at most 256 rows");
  static_assert(kLaunchRegisters <= kConsumerRegisters, "consumers can only gain registers");
};

// Thread blocks take shares in this order, in which the splits of a tile are adjacent.
__device__ __forceinline__ Share share_at(uint32_t index, const Sizes& sizes) {
  uint32_t tile = index, split = 0, batch_tile = 0;
  // A division takes tens of instructions, which small products notice.
  if (sizes.splits > 1) tile = index / sizes.splits, split = index % sizes.splits;
  if (sizes.batch_tiles > 1) {
    const uint32_t first = tile / (sizes.band_tiles * sizes.row_tiles) * sizes.band_tiles;
    const uint32_t width = min(sizes.band_tiles, sizes.batch_tiles - first);
    const uint32_t in_band = tile - first * sizes.row_tiles;
    batch_tile = first + in_band % width, tile = in_band / width;
  }
  return {batch_tile, tile, split, sizes};
}

// The place of a producer or a consumer in the ring of stages.
template <class S>
struct Turn {
  uint32_t stage = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == S::kStages) stage = 0, parity ^= 1;
  }
};

template <class S>
__device__ __forceinline__ void produce(typename S::Memory& memory, Turn<S>& turn,
                                        const Tile<S::kTokens>& tile, const Sizes& sizes, const Stack& stack,
                                        const TensorMap& x_map, const TensorMap& codes_map) {
  const Share& share = tile.share;
  const uint32_t first_row = share.row_tile * S::kRows;
  const uint32_t scale_row = first_row / kTileRows * kTileRows;
  const uint32_t scale_tiles = S::kScaleTiles == 2 && scale_row + kTileRows < sizes.rows ? 2 : 1;
  const uint64_t scale_stride = sizes.layout.tiles_across * kScaleTileBytes;
  const uint8_t* scales = tile.arrays.scales + tile.scale_offset(stack) +
                          scale_row / kTileRows * scale_stride +
                          share.first_col / kSliceCols * kScaleTileBytes;
#pragma unroll 1
  for (uint32_t col = share.first_col; col < share.end_col;
       col += kStageCols, scales += 2 * kScaleTileBytes) {
    auto& stage = memory.stages[turn.stage];
    Barrier& filled = memory.filled[turn.stage];
    const uint32_t scale_bytes = (col + kSliceCols < sizes.cols ? 2 : 1) * kScaleTileBytes;
    memory.emptied[turn.stage].wait(turn.parity ^ 1);
    filled.arrive_expecting(sizeof stage.x + sizeof stage.codes + scale_tiles * scale_bytes);
    copy_box(stage.codes, codes_map, col / 2, tile.expert * sizes.rows + first_row, filled);
    copy_bytes(stage.scales[0], scales, scale_bytes, filled);
    if (scale_tiles == 2) {
      copy_bytes(stage.scales[S::kScaleTiles - 1], scales + scale_stride, scale_bytes, filled);
    }
    copy_box(stage.x[0], x_map, col * 2, tile.first, filled);
    copy_box(stage.x[1], x_map, (col + kSliceCols) * 2, tile.first, filled);
    turn.advance();
  }
}

// Two threads for each row ask L2 for its first stage, each for a sector of codes and a word of scales.
template <class S>
__device__ __forceinline__ void prefetch_weights(const Arrays& arrays, const Sizes& sizes,
                                                 const Share& share) {
  const uint32_t row = share.row_tile * S::kRows + threadIdx.x / 2;
  const uint32_t col = share.first_col + threadIdx.x % 2 * kSliceCols;
  if (row >= sizes.rows || col >= share.end_col) return;
  prefetch_to_l2(arrays.data + uint64_t{row} * (sizes.cols / 2) + col / 2);
  prefetch_to_l2(arrays.scales + sizes.layout.scale_offset(row, col));
}

// Returns the first of a lane's two rows. wgmma takes them for rows r and r + 8, but adjacent ones can be
// stored together.
__device__ __forceinline__ uint32_t lane_row() { return threadIdx.x / 4 * 2; }

// Reads and decodes a lane's two rows.
template <class T, class S>
class Decoder {
 public:
  __device__ __forceinline__ explicit Decoder(const Share& share)
      : own_bytes(computed_once(0x40 + member() * 0x11)) {
#pragma unroll
    for (uint32_t vector = 0; vector < 4; ++vector) {
      // The copy has swizzled each row's four vectors.
      code_offsets[vector] = computed_once(lane_row() * 64 + (vector ^ threadIdx.x / 4 % 4) * 16);
    }
    const uint32_t row = share.row_tile * S::kRows % kTileRows + lane_row();
    scale_offset = computed_once((row / kTileRows * 2 + member() / 2) * kScaleTileBytes +
                                 Layout::offset_in_tile(row % kTileRows) + member() % 2 * 2);
  }

  // Each of a row's four lanes decodes two of the stage's scales, and later passes them to the others.
  __device__ __forceinline__ void decode_scales(const typename S::Stage& stage, int cols_left) {
    // The padding of the scales may hold anything, even NaN, so it is replaced with zero.
    const bool inside = static_cast<int>(member() * 2 * kBlock) < cols_left;
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint8_t* const bytes = stage.scales[0][0] + scale_offset + Layout::offset_in_tile(half);
      own_scales[half] = raise_scales<T>(inside ? *reinterpret_cast<const uint16_t*>(bytes) : 0);
    }
  }

  // Makes the operands of the four wgmma of a slice.
  __device__ __forceinline__ void decode(uint32_t (&operands)[4][4], const typename S::Stage& stage,
                                         uint32_t slice, bool hi_first) const {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t scales[2] = {__shfl_sync(~0u, own_scales[half], slice * 2, 4),
                                  __shfl_sync(~0u, own_scales[half], slice * 2 + 1, 4)};
      const uint2 bytes = {pick(stage.codes[half] + code_offsets[slice * 2]),
                           pick(stage.codes[half] + code_offsets[slice * 2 + 1])};
      uint32_t pairs[8];
      spread_bytes<T>(pairs, bytes, hi_first);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        operands[i / 2][i % 2 * 2 + half] =
            multiply_pairs<T>(pairs[i], repeat_half(scales[i / 4], i / 2 % 2));
      }
    }
  }

 private:
  static __device__ uint32_t member() { return threadIdx.x % 4; }

  // Returns the lane's byte of each of four words.
  __device__ __forceinline__ uint32_t pick(const uint8_t* vector) const {
    const uint4 words = *reinterpret_cast<const uint4*>(vector);
    return permute_bytes(permute_bytes(words.x, words.y, own_bytes),
                         permute_bytes(words.z, words.w, own_bytes), 0x5410);
  }

  uint32_t own_bytes, code_offsets[4], scale_offset, own_scales[2];
};

template <class T, class S>
__device__ __forceinline__ void consume(float (&sums)[S::kTokens / 2], typename S::Memory& memory,
                                        Turn<S>& turn, const Share& share, const Sizes& sizes) {
  const int all_cols = __shfl_sync(~0u, share.end_col - share.first_col, 0);
  Decoder<T, S> decoder(share);
  uint32_t last_stage = 0;
  const auto release_last_stage = [&] {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) memory.emptied[last_stage].arrive();
  };
  pin(sums);
#pragma unroll 1
  for (int cols_left = all_cols; cols_left > 0; cols_left -= kStageCols) {
    const auto& stage = memory.stages[turn.stage];
    memory.filled[turn.stage].wait(turn.parity);
    decoder.decode_scales(stage, cols_left);
#pragma unroll
    for (uint32_t slice = 0; slice < 2; ++slice) {
      uint32_t operands[4][4];
      decoder.decode(operands, stage, slice, sizes.layout.hi_first);
      const uint64_t x = matrix_descriptor(stage.x[slice]);
      pin(operands);
      begin_wgmma_group();
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) wgmma<T>(sums, operands[i], x + i * 2);
      end_wgmma_group();
      // This group runs on while the next is decoded. The one before it has now finished with its stage.
      wait_for_wgmma<1>();
      if (slice == 0 && cols_left != all_cols) release_last_stage();
    }
    last_stage = turn.stage;
    turn.advance();
  }
  wait_for_wgmma<0>();
  pin(sums);
  if (all_cols) release_last_stage();
}

template <class T, class S>
__device__ __forceinline__ void store_tile(const float (&sums)[S::kTokens / 2], typename S::Memory& memory,
                                           const Writer<T, 2>& writer, const Arrays& arrays,
                                           const Sizes& sizes, const Tile<S::kTokens>& tile) {
  // Calls `use` for each of the lane's tokens, with the token of the first lane and the sums of two rows.
  const auto for_each_pair = [&](auto use) {
#pragma unroll
    for (uint32_t i = 0; i < S::kTokens / 4; ++i) {
      const float pair[2] = {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
      use(i / 2 * 8 + i % 2, pair);
    }
  };
  const uint32_t own = threadIdx.x % 4 * 2;
  if (sizes.splits == 1) {
    // The lanes of a warp look up the tokens' rows together.
    constexpr uint32_t kAbsent = ~0u;
    uint32_t out_rows[ceil_div(S::kTokens, kWarp)];
#pragma unroll
    for (uint32_t i = 0; i * kWarp < S::kTokens; ++i) {
      const uint32_t token = i * kWarp + threadIdx.x % kWarp;
      out_rows[i] = token < tile.tokens ? tile.out_row(token) : kAbsent;
    }
    for_each_pair([&](uint32_t token, const float (&pair)[2]) {
      const uint32_t row = __shfl_sync(~0u, out_rows[token / kWarp], token % kWarp + own);
      writer.store(row, pair, row != kAbsent);
    });
    return;
  }
  // With splits a thread block has only one tile, so no copy is still writing to the stages.
  using TileEpilogue = Epilogue<T, S::kRows, S::kTokens, S::kConsumers>;
  const TileEpilogue epilogue(arrays, sizes, tile.share.split,
                              tile.share.row_tile * S::kRows + TileEpilogue::first_slot());
  sync_threads<S::kConsumers>();
  for_each_pair([&](uint32_t token, const float (&pair)[2]) {
    *reinterpret_cast<float2*>(&memory.sums[token + own][lane_row()]) = {pair[0], pair[1]};
  });
  epilogue.template finish<1>(
      tile.tokens, [&](int) { return memory.sums; }, [&](uint32_t index) { return tile.first + index; });
}

// The maps have boxes of a tile's tokens by 128 bytes, and of its rows by 64 bytes, each swizzled by its
// width. Without splits the grid may be smaller than the number of tiles. The launch reads SharedBytes from
// the kernel's name.
//
// With experts, x is what gather_tokens.cu wrote. There must be no splits, and bands of one tile, so that the
// empty groups come last.
template <class T, class S, int SharedBytes = S::kSharedBytes>
__global__ void __launch_bounds__(S::kThreads, S::kMinBlocksPerSm)
    hopper(const Arrays arrays, const Routes routes, const __grid_constant__ TensorMap x_map,
           const __grid_constant__ TensorMap codes_map, const Sizes sizes, const Stack stack) {
  auto& memory = shared_memory<typename S::Memory>();
  const uint32_t shares = sizes.batch_tiles * sizes.row_tiles * sizes.splits;
  if (threadIdx.x == S::kConsumers) {
    prefetch_map(x_map), prefetch_map(codes_map);
#pragma unroll
    for (uint32_t stage = 0; stage < S::kStages; ++stage) {
      memory.filled[stage].initialize(1);
      memory.emptied[stage].initialize(S::kConsumers / kWarp);
    }
    Barrier::publish();
  }
  __syncthreads();

  const auto for_each_tile = [&](auto use) {
    wait_for_earlier_kernels();
    for (uint32_t index = blockIdx.x; index < shares; index += gridDim.x) {
      Tile<S::kTokens> tile(arrays, share_at(index, sizes), sizes);
      if (stack.experts && !tile.follow_groups(routes.groups, stack, sizes)) break;
      use(tile, index + gridDim.x >= shares);
    }
  };
  Turn<S> turn;
  // The shuffle shows the compiler that a warp's lanes branch together.
  if (__shfl_sync(~0u, threadIdx.x / kWarpgroup, 0) == S::kWarpgroups) {
    release_registers<kProducerRegisters>();
    if (threadIdx.x != S::kConsumers) return;
    for_each_tile(
        [&](const auto& tile, bool) { produce<S>(memory, turn, tile, sizes, stack, x_map, codes_map); });
  } else {
    claim_registers<S::kConsumerRegisters>();
    if (!stack.experts) prefetch_weights<S>(arrays, sizes, share_at(blockIdx.x, sizes));
    for_each_tile([&](const auto& tile, bool is_last) {
      const Writer<T, 2> writer(tile.arrays, sizes, tile.share.row_tile * S::kRows + lane_row(), true);
      float sums[S::kTokens / 2] = {};
      consume<T, S>(sums, memory, turn, tile.share, sizes);
      if (is_last) let_next_kernel_start();
      store_tile<T, S>(sums, memory, writer, arrays, sizes, tile);
    });
  }
}

#define NVFP4_INSTANTIATE_HOPPER(...) NVFP4_INSTANTIATE_16_BIT(hopper, Hopper<__VA_ARGS__>)

NVFP4_INSTANTIATE_HOPPER(64, 32, 5, 3);
NVFP4_INSTANTIATE_HOPPER(64, 48, 4, 3);
NVFP4_INSTANTIATE_HOPPER(64, 64, 5, 2);
NVFP4_INSTANTIATE_HOPPER(64, 96, 3, 2);
NVFP4_INSTANTIATE_HOPPER(64, 112, 3, 2);
NVFP4_INSTANTIATE_HOPPER(64, 128, 3, 2);
NVFP4_INSTANTIATE_HOPPER(128, 64, 4, 2);
NVFP4_INSTANTIATE_HOPPER(128, 80, 7, 1);
NVFP4_INSTANTIATE_HOPPER(128, 96, 6, 1);
NVFP4_INSTANTIATE_HOPPER(128, 112, 5, 1);
NVFP4_INSTANTIATE_HOPPER(128, 128, 5, 1);
NVFP4_INSTANTIATE_HOPPER(128, 192, 3, 1);
NVFP4_INSTANTIATE_HOPPER(128, 256, 3, 1);
NVFP4_INSTANTIATE_HOPPER(192, 64, 7, 1);
NVFP4_INSTANTIATE_HOPPER(192, 96, 5, 1);
NVFP4_INSTANTIATE_HOPPER(192, 128, 4, 1);
NVFP4_INSTANTIATE_HOPPER(192, 160, 4, 1);

}  // namespace nvfp4
