__global__ void count_kernel(unsigned limit, unsigned* count) {
  const unsigned n = blockIdx.x * blockDim.x + threadIdx.x;
  bool is_prime = n >= 2 && n < limit;
  for (unsigned divisor = 2; is_prime && divisor * divisor <= n; ++divisor) is_prime = n % divisor != 0;
  const int found = __syncthreads_count(is_prime);
  if (threadIdx.x == 0) atomicAdd(count, found);
}

// Returns null on success, and otherwise an error message.
extern "C" const char* count_primes(int limit, unsigned* count) {
  constexpr int kThreads = 256;
  const unsigned end = max(limit, 0);
  unsigned* on_gpu = nullptr;
  if (cudaMalloc(&on_gpu, sizeof(unsigned)) == cudaSuccess) {
    cudaMemset(on_gpu, 0, sizeof(unsigned));
    count_kernel<<<end / kThreads + 1, kThreads>>>(end, on_gpu);
    cudaMemcpy(count, on_gpu, sizeof(unsigned), cudaMemcpyDeviceToHost);
    cudaFree(on_gpu);
  }
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
