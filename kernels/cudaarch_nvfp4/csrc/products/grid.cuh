// Wraps the instructions with which thread blocks work together, and kernels overlap. On a target without the
// feature they do nothing, and the launch then asks for neither.
#pragma once

#include <stdint.h>

namespace nvfp4 {

// With dependent launch a kernel may start before the one ahead of it in the stream has finished. Until this
// returns, it must neither read nor write global memory.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if CUDAARCH_HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every thread block has called this, the next kernel may start, if it was launched as a dependent.
__device__ __forceinline__ void let_next_kernel_start() {
#if CUDAARCH_HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// This is safe while an earlier kernel still writes that memory, because its writes go through L2 too.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
#if CUDAARCH_HAS_DEPENDENT_LAUNCH
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
#endif
}

// Waits for the first `Threads` threads of the thread block.
template <int Threads>
__device__ __forceinline__ void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Waits for every thread of the cluster that has not exited.
__device__ __forceinline__ void sync_cluster() {
#if CUDAARCH_HAS_CLUSTERS
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// This is the same, but does not wait for the thread's stores, nor make them visible.
__device__ __forceinline__ void sync_cluster_relaxed() {
#if CUDAARCH_HAS_CLUSTERS
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// Reads what the thread block of this `rank` in the cluster has at the same place in its shared memory.
__device__ __forceinline__ float4 read_from_cluster(const float* own, uint32_t rank) {
  float4 value = {};
#if CUDAARCH_HAS_CLUSTERS
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(own))), "r"(rank)
      : "memory");
#endif
  return value;
}

}  // namespace nvfp4
