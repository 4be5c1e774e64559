// Sorts routes by expert, and cuts them into groups of one tile each. This is a counting sort in one thread
// block.
//
// The order within an expert differs from run to run. That changes no bit of the product, because a tensor
// core treats every token of a tile alike.
#include "../common.cuh"
#include "grid.cuh"
#include "routes.cuh"

namespace nvfp4 {

constexpr uint32_t kSortingThreads = 512;

// Returns the sum of `value` over the threads before this one, and sets `total` to that over all.
__device__ __forceinline__ uint64_t sum_before(uint64_t value, uint64_t& total) {
  __shared__ uint64_t warp_totals[kSortingThreads / kWarp];
  const uint32_t warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  uint64_t sum = value;
#pragma unroll
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == kWarp - 1) warp_totals[warp] = sum;
  __syncthreads();
  total = 0;
#pragma unroll
  for (uint32_t each = 0; each < kSortingThreads / kWarp; ++each) {
    total += warp_totals[each];
    if (each < warp) sum += warp_totals[each];
  }
  return sum - value;
}

// Calls `use` with each of the thread's routes and its expert. Several ids are read at once, to hide their
// latency.
template <class Use>
__device__ __forceinline__ void for_each_route(const void* ids, const Stack& stack, uint32_t routes,
                                               Use use) {
  constexpr uint32_t kAtOnce = 8;
  for (uint32_t first = threadIdx.x; first < routes; first += kAtOnce * kSortingThreads) {
    uint32_t experts[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i)
      experts[i] = stack.expert_of(ids, min(first + i * kSortingThreads, routes - 1));
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      if (first + i * kSortingThreads < routes) use(first + i * kSortingThreads, experts[i]);
    }
  }
}

// Fills all `most_groups` groups, of which the spare ones are empty, and the routes that follow them. The
// launch gives it one word of shared memory for each expert, and one more.
__global__ void __launch_bounds__(kSortingThreads)
    sort_routes(Group* groups, const void* ids, const Stack stack, uint32_t routes, uint32_t group_size,
                uint32_t most_groups) {
  extern __shared__ uint32_t counts[];
  const uint32_t bins = stack.experts + 1, bins_per_thread = ceil_div(bins, kSortingThreads);
  const uint32_t first_bin = threadIdx.x * bins_per_thread, end_bin = min(first_bin + bins_per_thread, bins);
  for (uint32_t bin = first_bin; bin < end_bin; ++bin) counts[bin] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  for_each_route(ids, stack, routes, [&](uint32_t, uint32_t expert) { atomicAdd(&counts[expert], 1); });
  __syncthreads();

  // One scan counts routes in its low half and groups in its high half.
  uint64_t own = 0, total;
  for (uint32_t bin = first_bin; bin < end_bin; ++bin) {
    own += counts[bin] + (uint64_t{(counts[bin] + group_size - 1) / group_size} << 32);
  }
  const uint64_t before = sum_before(own, total);
  uint32_t first = before, group = before >> 32;
  for (uint32_t bin = first_bin; bin < end_bin; ++bin) {
    const uint32_t count = counts[bin];
    for (uint32_t done = 0; done < count; done += group_size) {
      groups[group++] = {bin, first + done, min(count - done, group_size)};
    }
    counts[bin] = first;
    first += count;
  }
  for (group = (total >> 32) + threadIdx.x; group < most_groups; group += kSortingThreads) groups[group] = {};
  __syncthreads();

  Route* const sorted = reinterpret_cast<Route*>(groups + most_groups);
  for_each_route(ids, stack, routes, [&](uint32_t route, uint32_t expert) {
    sorted[atomicAdd(&counts[expert], 1)] = {route, route / stack.routes_per_token};
  });
}

}  // namespace nvfp4
