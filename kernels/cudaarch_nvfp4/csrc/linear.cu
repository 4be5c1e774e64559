// x * weight^T for a few rows of x, straight from the packed weights.
//
// The weights are the tensor core's 16-row operand and x its 8-column one. A thread group owns a few
// tiles of 16 weight rows; its warps share out the columns, 128 at a step, and add up at the end.
// A sum does not depend on the order of its terms, so a lane feeds the tensor core the 32 adjacent
// weights that it loaded, and x is arranged to match.
#include <stddef.h>

#include "floats.cuh"
#include "launch.cuh"
#include "layout.cuh"
#include "mma.cuh"

namespace nvfp4 {
namespace {

constexpr uint32_t kLaneCols = 32;                // the weights in one 16-byte vector
constexpr uint32_t kStepCols = 4 * kLaneCols;     // four lanes share a row
constexpr uint32_t kStepVectors = kStepCols / 8;  // in one row of x

struct Problem {
  uint16_t* out;
  const uint16_t* x;
  const uint16_t* bias;
  const uint8_t* data;
  const uint8_t* scales;
  const float* global_scale;
  uint32_t batch, rows, cols;
  Layout layout;
};

// A group has `Tiles` x 16 rows of weights and `BatchTiles` x 8 rows of x. Each of its warps keeps
// `Steps` in flight, and `Resident` groups must fit a multiprocessor's registers.
template <int Tiles, int BatchTiles, int Warps, int Steps, int Resident>
struct Shape {
  enum { kTiles = Tiles, kBatchTiles = BatchTiles, kWarps = Warps, kSteps = Steps, kResident = Resident };
  static constexpr uint32_t kRows = 16 * Tiles, kBatch = 8 * BatchTiles, kThreads = Warps * kWarp;

  struct Step {
    uint4 x[kBatch * kStepVectors];
    uint4 codes[Tiles][2][kWarp];
    uint16_t scales[Tiles][2][kWarp];
  };
  union WarpMemory {
    Step steps[Steps];
    float sums[kBatch][kRows + 4];  // padded to spread the lanes over the banks
  };
};

#if CUDAARCH_HAS_BF16

// A tile takes four rows from each quarter of a swizzle tile, because their scales are adjacent.
__device__ uint32_t weight_row(uint32_t tile, uint32_t slot) {
  return tile / 8 * kTileRows + tile % 8 * 4 + slot % 4 + slot / 4 * 32;
}

// Where a vector of x goes in a step, so that reads do not meet in a bank. Each stays within its
// 128 bytes: copies that scatter further are several times slower.
__device__ uint32_t x_slot(uint32_t row, uint32_t vector) {
  return row * kStepVectors + (vector ^ (vector / 8 * 2) ^ (row % 2));
}

// Word i gets elements i and i + 4 of a word, placed across the exponent and mantissa of two 16-bit
// floats. They come out tiny; the block's scale, raised by kScaleGain, brings them back, and the
// product is exact. kSumGain is the power of two that is then still missing.
template <class T>
__device__ __forceinline__ uint4 spread(uint32_t word) {
  // Each select puts the sign and magnitude bits of two pairs at the right distance from each other.
  if constexpr (kIsBFloat16<T>) {
    constexpr uint32_t kSigns = 0x88008800, kPair = 0x81C081C0;
    const uint32_t low = select_bits(kSigns, word << 8, word << 2);
    const uint32_t high = select_bits(kSigns, word, word >> 6);
    return {low << 4 & kPair, low & kPair, high << 4 & kPair, high & kPair};
  } else {
    constexpr uint32_t kSigns = 0x80808080, kPair = 0x8E008E00;
    const uint32_t even = select_bits(kSigns, word << 4, word << 1);
    const uint32_t odd = select_bits(kSigns, word, word >> 3);
    return {even << 8 & kPair, odd << 8 & kPair, even & kPair, odd & kPair};
  }
}

__device__ __forceinline__ uint32_t word_of(uint4 v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

template <class T>
constexpr float kScaleGain = kIsBFloat16<T> ? 0x1p118f : 0x1p7f;
template <class T>
constexpr float kSumGain = kIsBFloat16<T> ? 0x1p8f : 0x1p7f;

// Two blocks' scales, as a pair of T.
template <class T>
__device__ __forceinline__ uint32_t raise_scales(uint16_t scales) {
  const float raised[2] = {decode_e4m3(scales, 0) * kScaleGain<T>, decode_e4m3(scales, 1) * kScaleGain<T>};
  return T::pack(raised);
}

// What a lane holds of one tile in one step: two blocks from each of two rows.
struct Weights {
  uint4 codes[2];
  uint16_t scales[2];
};

template <class T, int BatchTiles>
__device__ __forceinline__ void accumulate(float (&sums)[BatchTiles][4], const Weights& weights,
                                           const uint4 (&x)[BatchTiles][4]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    uint32_t a[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 pairs = spread<T>(word_of(weights.codes[half], word));
      const uint32_t scale = repeat_half(raise_scales<T>(weights.scales[half]), word / 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i / 2][i % 2 * 2 + half] = multiply_pairs<T>(word_of(pairs, i), scale);
    }
#pragma unroll
    for (int b = 0; b < BatchTiles; ++b) mma<T>(sums[b], a[0], x[b][word].x, x[b][word].y);
#pragma unroll
    for (int b = 0; b < BatchTiles; ++b) mma<T>(sums[b], a[1], x[b][word].z, x[b][word].w);
  }
}

// Eight values of x in the order of `spread`.
__device__ __forceinline__ uint4 pair_up(uint4 v, bool hi_first) {
  const uint32_t low = hi_first ? 0x7632 : 0x5410, high = low ^ 0x2222;
  return {__byte_perm(v.x, v.z, low), __byte_perm(v.x, v.z, high), __byte_perm(v.y, v.w, low),
          __byte_perm(v.y, v.w, high)};
}

// One lane's share of the copies that bring its warp's steps to shared memory, in turn.
template <class S>
class Fetcher {
 public:
  __device__ Fetcher(const Problem& p, uint32_t first_tile, uint32_t first_x, uint32_t first_col)
      : p(p), lane(threadIdx.x % kWarp), col(first_col), x_rows(p.batch - first_x) {
    // Past the last row a lane reads that row again; its sum is not stored.
    const auto row = [&](int tile, uint32_t slot) {
      return min(weight_row(first_tile + tile, slot), p.rows - 1);
    };
    x = p.x + uint64_t{first_x + x_row()} * p.cols + col + x_col();
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      scales[tile] = p.scales + p.layout.scale_offset({row(tile, lane / 2), (col + scale_col()) / kBlock});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        codes[tile][half] =
            p.data + (uint64_t{row(tile, lane / 4 + half * 8)} * p.cols + col + code_col()) / 2;
      }
    }
  }

  __device__ __forceinline__ void fetch(typename S::Step& step) {
    using Step = typename S::Step;
    constexpr uint32_t kStride = S::kWarps * kStepCols;
    if (col < p.cols) {
      const uint32_t target = __cvta_generic_to_shared(&step), left = p.cols - col;
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t slot = (tile * 2 + half) * kWarp + lane;
          copy_vector(target + offsetof(Step, codes) + slot * 16, codes[tile][half], code_col() < left);
          codes[tile][half] += kStride / 2;
        }
        copy_word(target + offsetof(Step, scales) + (tile * kWarp + lane) * 4, scales[tile],
                  scale_col() < left);
        scales[tile] += p.layout.col_offset(kStride / kBlock);
      }
      const uint32_t x_target = target + x_slot(x_row(), x_col() / 8) * 16;
      const uint32_t rows_present = x_col() < left ? x_rows - x_row() : 0;
#pragma unroll
      for (uint32_t row = 0; row < S::kBatch; row += 2) {
        copy_vector(x_target + row * kStepVectors * 16, x + uint64_t{row} * p.cols, row < rows_present);
      }
      x += kStride;
      col += kStride;
    }
    end_copy_group();
  }

 private:
  __device__ uint32_t code_col() const { return lane % 4 * kLaneCols; }
  __device__ uint32_t scale_col() const { return lane % 2 * (kTileCols * kBlock); }
  __device__ uint32_t x_row() const { return lane / kStepVectors; }
  __device__ uint32_t x_col() const { return lane % kStepVectors * 8; }

  const Problem& p;
  uint32_t lane, col, x_rows;
  const uint16_t* x;
  const uint8_t* codes[S::kTiles][2];
  const uint8_t* scales[S::kTiles];
};

template <class T, class S>
__device__ __forceinline__ void multiply(const Problem& p) {
  extern __shared__ uint4 shared[];
  auto* const memory = reinterpret_cast<typename S::WarpMemory*>(shared);
  // The shuffle shows the compiler that a warp's lanes branch together.
  const uint32_t warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const uint32_t quad = lane / 4, member = lane % 4;
  // Groups that read the same weights are neighbours, so that they meet in the cache.
  const uint32_t batch_groups = (p.batch + S::kBatch - 1) / S::kBatch;
  const uint32_t first_tile = blockIdx.x / batch_groups * S::kTiles;
  const uint32_t first_x = blockIdx.x % batch_groups * S::kBatch;

  Fetcher<S> fetcher(p, first_tile, first_x, warp * kStepCols);
#pragma unroll
  for (auto& step : memory[warp].steps) fetcher.fetch(step);

  // What the end needs is asked for now, to hide the wait.
  const uint32_t out_slot = threadIdx.x % S::kRows;
  const uint32_t out_row = weight_row(first_tile + out_slot / 16, out_slot % 16);
  const uint16_t bias = p.bias && out_row < p.rows ? p.bias[out_row] : 0;
  const float g = *p.global_scale;

  float sums[S::kTiles][S::kBatchTiles][4] = {};
  uint32_t turn = 0;
#pragma unroll 1
  for (uint32_t col = warp * kStepCols; col < p.cols; col += S::kWarps * kStepCols) {
    auto& step = memory[warp].steps[turn];
    turn = (turn + 1) % S::kSteps;
    wait_for_copies<S::kSteps - 1>();
    __syncwarp();
    uint4 x[S::kBatchTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * S::kBatchTiles; ++i) {
      x[i / 4][i % 4] =
          pair_up(step.x[i / 4 * 8 * kStepVectors + x_slot(quad, member * 4 + i % 4)], p.layout.hi_first);
    }
    Weights weights[S::kTiles];
    const bool inside = col + member * kLaneCols < p.cols;  // padding may hold anything, even NaN
#pragma unroll
    for (int i = 0; i < 2 * S::kTiles; ++i) {
      weights[i / 2].codes[i % 2] = step.codes[i / 2][i % 2][lane];
      weights[i / 2].scales[i % 2] = inside ? step.scales[i / 2][i % 2][lane] : 0;
    }
    __syncwarp();
    fetcher.fetch(step);
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) accumulate<T>(sums[tile], weights[tile], x);
  }

#pragma unroll
  for (int i = 0; i < S::kTiles * S::kBatchTiles * 4; ++i) {
    const int tile = i / 4 / S::kBatchTiles, b = i / 4 % S::kBatchTiles, part = i % 4;
    memory[warp].sums[b * 8 + member * 2 + part % 2][tile * 16 + quad + part / 2 * 8] = sums[tile][b][part];
  }
  __syncthreads();
  if (out_row >= p.rows) return;
  const uint32_t batch = min(S::kBatch, p.batch - first_x);
#pragma unroll 1
  for (uint32_t x_row = threadIdx.x / S::kRows; x_row < batch; x_row += S::kThreads / S::kRows) {
    float sum = 0;  // in a fixed order, so results repeat exactly
#pragma unroll
    for (int w = 0; w < S::kWarps; ++w) sum += memory[w].sums[x_row][out_slot];
    const float result[2] = {sum * kSumGain<T> * g + T::unpack(bias, 0), 0.0f};
    p.out[uint64_t{first_x + x_row} * p.rows + out_row] = T::pack(result);
  }
}

#endif

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident) linear(const Problem problem) {
#if CUDAARCH_HAS_BF16
  multiply<T, S>(problem);
#else
  __trap();  // nvfp4_has_linear steers callers away
#endif
}

struct Kernel {
  void (*function)(Problem);
  int tiles, batch, threads, shared_bytes;
};

template <class T, class S>
Kernel kernel() {
  return {linear<T, S>, S::kTiles, S::kBatch, S::kThreads, S::kWarps * sizeof(typename S::WarpMemory)};
}

struct Plan {
  uint32_t least_batch, most_batch;
  uint32_t most_groups;  // for each multiprocessor
  Kernel kernel;
};

// A last, partly filled wave of groups costs as much as a full one. So the first plan wins whose groups
// all run at once; they go from small groups with many warps to large ones with few.
template <class T>
cudaError_t launch_linear(const Problem& p, void* stream) {
  constexpr uint32_t kAny = UINT32_MAX;
  static const Plan plans[] = {
      {0, 8, 2, kernel<T, Shape<1, 1, 8, 2, 3>>()},
      {0, 8, 6, kernel<T, Shape<1, 1, 4, 2, 6>>()},
      {0, 8, 5, kernel<T, Shape<2, 1, 4, 1, 5>>()},
      {0, 8, kAny, kernel<T, Shape<1, 1, 4, 2, 6>>()},

      {9, kAny, 1, kernel<T, Shape<1, 2, 8, 2, 2>>()},
      {9, kAny, 1, kernel<T, Shape<2, 2, 8, 2, 2>>()},
      {9, kAny, 3, kernel<T, Shape<2, 2, 4, 2, 4>>()},
      {9, 16, 4, kernel<T, Shape<2, 2, 4, 1, 4>>()},
      {9, 16, 3, kernel<T, Shape<4, 2, 4, 1, 3>>()},
      {9, 16, kAny, kernel<T, Shape<2, 2, 4, 2, 4>>()},

      {17, kAny, 3, kernel<T, Shape<2, 4, 4, 1, 3>>()},
      {17, kAny, kAny, kernel<T, Shape<4, 4, 4, 1, 2>>()},
  };
  int device, multiprocessors, most_shared;
  cudaError_t error = cudaGetDevice(&device);
  if (!error) error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  if (!error) error = cudaDeviceGetAttribute(&most_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (error) return error;

  const uint64_t tiles = ceil_div(p.rows, kTileRows) * (kTileRows / 16);
  for (const Plan& plan : plans) {
    if (p.batch < plan.least_batch || p.batch > plan.most_batch) continue;
    const auto [function, group_tiles, group_batch, threads, shared_bytes] = plan.kernel;
    const uint64_t groups = tiles / group_tiles * ceil_div(p.batch, group_batch);
    if (groups > uint64_t{plan.most_groups} * multiprocessors || shared_bytes > most_shared) continue;
    if (shared_bytes > 48 << 10) {  // a kernel has to ask for more
      error = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared);
      if (error) return error;
    }
    return launch(function, groups, threads, shared_bytes, stream, p);
  }
  return cudaErrorInvalidConfiguration;
}

}  // namespace
}  // namespace nvfp4

int nvfp4_linear(void* out, const void* x, const void* bias, int dtype, int64_t batch, int64_t rows,
                 int64_t cols, const void* data, const void* scales, const float* global_scale, int format,
                 void* stream) {
  using namespace nvfp4;
  constexpr int64_t kLargestSide = INT32_MAX;
  for (const int64_t side : {batch, rows, cols}) {
    if (side < 0 || side > kLargestSide) return cudaErrorInvalidValue;
  }
  if (cols % (format & NVFP4_SWIZZLED ? kLaneCols : kTileCols * kBlock)) return cudaErrorInvalidValue;
  if (!aligned(x, 16) || !aligned(data, 16) || !aligned(scales, 4)) return cudaErrorInvalidValue;
  const Problem problem{static_cast<uint16_t*>(out),         static_cast<const uint16_t*>(x),
                        static_cast<const uint16_t*>(bias),  static_cast<const uint8_t*>(data),
                        static_cast<const uint8_t*>(scales), global_scale,
                        static_cast<uint32_t>(batch),        static_cast<uint32_t>(rows),
                        static_cast<uint32_t>(cols),         Layout(rows, cols, format)};
  if (dtype == NVFP4_BFLOAT16) return launch_linear<BFloat16>(problem, stream);
  if (dtype == NVFP4_FLOAT16) return launch_linear<Float16>(problem, stream);
  return cudaErrorInvalidValue;
}
