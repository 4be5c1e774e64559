// These instructions exist only where the registry lists `tma`, so this file is a part of its own.
#include "count.cuh"

__global__ void count_bulk(const unsigned char* data, Count* counts) {
  __shared__ alignas(16) unsigned char tile[kTile];
  __shared__ unsigned long long arrival;
  const unsigned to = __cvta_generic_to_shared(tile), barrier = __cvta_generic_to_shared(&arrival);
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "fence.proxy.async.shared::cta;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        :
        : "r"(barrier), "r"(to), "l"(data + size_t{blockIdx.x} * kTile), "n"(kTile)
        : "memory");
  }
  __syncthreads();
  for (unsigned arrived = 0; !arrived;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(arrived)
        : "r"(barrier)
        : "memory");
  }
  count_tile(tile, kTile, counts);
}

void launch_bulk(const unsigned char* data, size_t whole_tiles, Count* counts) {
  count_bulk<<<whole_tiles, kValues>>>(data, counts);
}
