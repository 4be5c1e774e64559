// Multiplies routed tokens by a stack of experts without tensor cores. It is slow, and serves where tiled.cu
// cannot: for float32, for widths that are no multiple of 32, and on GPUs without the `bf16` feature.
#include "../common.cuh"
#include "../e2m1.cuh"
#include "../exact.cuh"
#include "../floats.cuh"
#include "../layout.cuh"
#include "routes.cuh"

namespace nvfp4 {

constexpr int kPlainThreads = 256;

// Each warp computes one element of the result at a time. `layout` describes one expert.
template <class T>
__global__ void __launch_bounds__(kPlainThreads)
    plain_experts(typename T::Bits* out, const typename T::Bits* x, const typename T::Bits* bias,
                  const uint2* data, const uint8_t* scales, const float* global_scales, const void* ids,
                  const Layout layout, const Stack stack, uint64_t routes) {
  constexpr uint32_t kWarps = kPlainThreads / kWarp;
  const uint32_t lane = threadIdx.x % kWarp;
  for (uint64_t index = uint64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp; index < routes * layout.rows;
       index += uint64_t{gridDim.x} * kWarps) {
    const uint64_t route = index / layout.rows, row = index % layout.rows,
                   expert = stack.expert_of(ids, route);
    float sum[2] = {};
    if (expert < stack.experts) {
      const auto* const values = x + route / stack.routes_per_token * layout.cols * kBlock;
      const uint64_t stack_row = expert * layout.rows + row;
#pragma unroll 1
      for (uint64_t col = lane; col < layout.cols; col += kWarp) {
        const uint2 codes = data[stack_row * layout.cols + col];
        const uint8_t scale = scales[expert * stack.scale_vectors * 16 + layout.scale_offset({row, col})];
        const float step = exact::multiply(global_scales[expert], decode_e4m3(scale, 0));
        float weights[2][8];
        decode_e2m1(codes.x, weights[0]), decode_e2m1(codes.y, weights[1]);
#pragma unroll
        for (int i = 0; i < kBlock; ++i) {
          const float weight = exact::multiply(weights[i / 8][i % 8], step);
          sum[0] = exact::multiply_add(weight, T::unpack(values[col * kBlock + i], 0), sum[0]);
        }
      }
#pragma unroll
      for (int distance = kWarp / 2; distance; distance /= 2) {
        sum[0] = exact::add(sum[0], __shfl_xor_sync(~0u, sum[0], distance));
      }
      if (bias) sum[0] = exact::add(sum[0], T::unpack(bias[stack_row], 0));
    }
    if (lane == 0) out[index] = T::pack(sum);
  }
}

NVFP4_INSTANTIATE(plain_experts<BFloat16>);
NVFP4_INSTANTIATE(plain_experts<Float16>);
NVFP4_INSTANTIATE(plain_experts<Float32>);

}  // namespace nvfp4
