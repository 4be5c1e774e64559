#include <cstdint>

constexpr int kWarp = 32;

// Each warp normalizes one row.
__global__ void rms_norm_kernel(const float* x, const float* weight, float* out, int64_t width, float eps) {
  x += blockIdx.x * width;
  out += blockIdx.x * width;
  float squares = 0;
  for (int64_t i = threadIdx.x; i < width; i += kWarp) squares += x[i] * x[i];
  for (int step = kWarp / 2; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  const float scale = rsqrtf(squares / width + eps);
  for (int64_t i = threadIdx.x; i < width; i += kWarp) out[i] = x[i] * scale * weight[i];
}

void launch_rms_norm(const float* x, const float* weight, float* out, int64_t rows, int64_t width, float eps,
                     cudaStream_t stream) {
  rms_norm_kernel<<<rows, kWarp, 0, stream>>>(x, weight, out, width, eps);
}
