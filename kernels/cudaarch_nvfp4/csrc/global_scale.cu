// Finds a tensor's global scale. The scale grows with the magnitude, so each thread block computes the
// scale of its own share, and atomicMax keeps the largest. That needs no workspace and no second pass.
#include "global_scale.cuh"

namespace nvfp4 {
namespace {

// The grid is limited because all thread blocks update the same atomic.
constexpr uint64_t kMaxThreadBlocks = 8192;

// In a CUDA graph this kernel is faster than a memset.
__global__ void clear(float* global_scale) { *global_scale = 0; }

template <class T>
__global__ void __launch_bounds__(kScaleThreads)
    find_global_scale(const typename T::Bits* __restrict__ x, uint64_t count, float* global_scale) {
  const float g = partial_global_scale<T>(x, count, blockIdx.x, gridDim.x);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    *global_scale = g;
  } else {
    atomicMax(reinterpret_cast<uint32_t*>(global_scale), __float_as_uint(g));
  }
}

}  // namespace
}  // namespace nvfp4

int nvfp4_global_scale(const void* x, int dtype, int64_t count, float* global_scale, void* stream) {
  using namespace nvfp4;
  if (count < 0) return cudaErrorInvalidValue;
  return with_type(dtype, [&](auto type) {
    using T = decltype(type);
    const uint64_t bytes = count * sizeof(typename T::Bits);
    uint64_t thread_blocks = 1;
    if (bytes > kSmallTensorBytes) {
      thread_blocks = min(ceil_div(bytes, kScaleThreads * kScaleLoads * sizeof(uint4)), kMaxThreadBlocks);
      if (const cudaError_t error = launch(clear, 1, 1, 0, stream, global_scale)) return error;
    }
    return launch(find_global_scale<T>, thread_blocks, kScaleThreads, 0, stream,
                  static_cast<const typename T::Bits*>(x), count, global_scale);
  });
}
