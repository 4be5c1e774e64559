#pragma once
#include <cstddef>

using Count = unsigned long long;
// A thread block counts one tile, with a thread for each byte value.
constexpr int kValues = 256;
constexpr int kTile = 16384;

__device__ inline void count_tile(const unsigned char* tile, size_t size, Count* counts) {
  __shared__ unsigned local[kValues];
  local[threadIdx.x] = 0;
  __syncthreads();
  for (size_t i = threadIdx.x; i < size; i += kValues) atomicAdd(&local[tile[i]], 1u);
  __syncthreads();
  atomicAdd(&counts[threadIdx.x], Count{local[threadIdx.x]});
}

void launch_bulk(const unsigned char* data, size_t whole_tiles, Count* counts);
