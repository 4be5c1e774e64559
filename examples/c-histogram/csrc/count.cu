#include "count.cuh"

__global__ void count_plain(const unsigned char* data, size_t size, Count* counts) {
  const size_t start = size_t{blockIdx.x} * kTile;
  count_tile(data + start, min(size - start, size_t{kTile}), counts);
}

static void launch(const unsigned char* data, size_t size, Count* counts) {
  size_t done = 0;
#ifdef WITH_BULK_COPY
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (CUDAARCH_RUNS_WITH_TMA(major, minor) && size >= kTile) {
    launch_bulk(data, size / kTile, counts);
    done = size / kTile * kTile;
  }
#endif
  const size_t rest = size - done;
  if (rest) count_plain<<<(rest + kTile - 1) / kTile, kValues>>>(data + done, rest, counts);
}

// Returns null on success, and otherwise an error message.
extern "C" const char* count_bytes(const unsigned char* data, size_t size, Count* counts) {
  constexpr size_t kCountBytes = kValues * sizeof(Count);
  Count* on_gpu = nullptr;
  if (cudaMalloc(&on_gpu, kCountBytes + size) == cudaSuccess) {
    auto* bytes = reinterpret_cast<unsigned char*>(on_gpu + kValues);
    cudaMemset(on_gpu, 0, kCountBytes);
    cudaMemcpy(bytes, data, size, cudaMemcpyHostToDevice);
    launch(bytes, size, on_gpu);
    cudaMemcpy(counts, on_gpu, kCountBytes, cudaMemcpyDeviceToHost);
    cudaFree(on_gpu);
  }
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
