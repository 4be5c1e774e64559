// Wraps the instructions that only hopper.cu uses: mbarriers, tensor copies and wgmma.
#pragma once

#include <stdint.h>

#include "mma.cuh"

namespace nvfp4 {

// This is a CUtensorMap, which the driver fills in.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A phase of an mbarrier ends when all its threads have arrived, and all the bytes that they expect.
class Barrier {
 public:
  __device__ __forceinline__ void initialize(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  // Tensor copies go through the async proxy, which sees initialized barriers only after this.
  static __device__ __forceinline__ void publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier counts as having ended one of parity 1.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state;
};

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts copying the map's box at this byte of this row, with zeros past the ends of the matrix.
__device__ __forceinline__ void copy_box(void* target, const TensorMap& map, uint32_t col, uint32_t row,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void copy_bytes(void* target, const void* source, uint32_t bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// These change the registers of each thread in the warpgroup, within what the thread block was launched with.
template <int Registers>
__device__ __forceinline__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

__device__ __forceinline__ void begin_wgmma_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void end_wgmma_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` of this warpgroup's wgmma groups are still running.
template <int Pending>
__device__ __forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving other uses of a register across a wgmma fence or wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class Element, int Count>
__device__ __forceinline__ void pin(Element (&values)[Count]) {
#pragma unroll
  for (auto& value : values) pin(value);
}

// Describes rows of 128 bytes with the 128-byte swizzle, in which groups of eight rows are 1024 bytes apart.
__device__ __forceinline__ uint64_t matrix_descriptor(const void* start) {
  constexpr uint64_t kSwizzle = uint64_t{1} << 62, kGroupStride = uint64_t{1024 / 16} << 32;
  return kSwizzle | kGroupStride | (shared_address(start) & 0x3FFFF) / 16;
}

// Inline PTX must name every register. NVFP4_LIST_n has the numbers of n sums, and NVFP4_SUMS_n the operands.
// clang-format off
#define NVFP4_LIST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NVFP4_LIST_16 NVFP4_LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NVFP4_LIST_24 NVFP4_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NVFP4_LIST_32 NVFP4_LIST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NVFP4_LIST_40 NVFP4_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NVFP4_LIST_48 NVFP4_LIST_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NVFP4_LIST_56 NVFP4_LIST_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NVFP4_LIST_64 NVFP4_LIST_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NVFP4_LIST_80 NVFP4_LIST_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NVFP4_LIST_96 NVFP4_LIST_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NVFP4_LIST_128 NVFP4_LIST_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109" \
  ",%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define NVFP4_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define NVFP4_SUMS_8(i) NVFP4_SUMS_4(i), NVFP4_SUMS_4(i + 4)
#define NVFP4_SUMS_16(i) NVFP4_SUMS_8(i), NVFP4_SUMS_8(i + 8)
#define NVFP4_SUMS_24(i) NVFP4_SUMS_16(i), NVFP4_SUMS_8(i + 16)
#define NVFP4_SUMS_32(i) NVFP4_SUMS_16(i), NVFP4_SUMS_16(i + 16)
#define NVFP4_SUMS_40(i) NVFP4_SUMS_32(i), NVFP4_SUMS_8(i + 32)
#define NVFP4_SUMS_48(i) NVFP4_SUMS_32(i), NVFP4_SUMS_16(i + 32)
#define NVFP4_SUMS_56(i) NVFP4_SUMS_32(i), NVFP4_SUMS_24(i + 32)
#define NVFP4_SUMS_64(i) NVFP4_SUMS_32(i), NVFP4_SUMS_32(i + 32)
#define NVFP4_SUMS_80(i) NVFP4_SUMS_64(i), NVFP4_SUMS_16(i + 64)
#define NVFP4_SUMS_96(i) NVFP4_SUMS_64(i), NVFP4_SUMS_32(i + 64)
#define NVFP4_SUMS_128(i) NVFP4_SUMS_64(i), NVFP4_SUMS_64(i + 64)

#define NVFP4_WGMMA_OF(type, tokens, count, inputs)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type            \
               " {" NVFP4_LIST_##count "}, " inputs ", 1, 1, 1, 0;"                            \
               : NVFP4_SUMS_##count(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts sums[64 x tokens] += a[64 x 16] * b[16 x tokens], where `b` is a matrix descriptor.
#define NVFP4_WGMMA(tokens, count, inputs)                                                     \
  template <class T>                                                                           \
  __device__ __forceinline__ void wgmma(float (&sums)[count], const uint32_t (&a)[4], uint64_t b) { \
    if constexpr (kIsBFloat16<T>) NVFP4_WGMMA_OF("bf16", tokens, count, inputs);               \
    else NVFP4_WGMMA_OF("f16", tokens, count, inputs);                                         \
  }

NVFP4_WGMMA(32, 16, "{%16,%17,%18,%19}, %20")
NVFP4_WGMMA(48, 24, "{%24,%25,%26,%27}, %28")
NVFP4_WGMMA(64, 32, "{%32,%33,%34,%35}, %36")
NVFP4_WGMMA(80, 40, "{%40,%41,%42,%43}, %44")
NVFP4_WGMMA(96, 48, "{%48,%49,%50,%51}, %52")
NVFP4_WGMMA(112, 56, "{%56,%57,%58,%59}, %60")
NVFP4_WGMMA(128, 64, "{%64,%65,%66,%67}, %68")
NVFP4_WGMMA(160, 80, "{%80,%81,%82,%83}, %84")
NVFP4_WGMMA(192, 96, "{%96,%97,%98,%99}, %100")
NVFP4_WGMMA(256, 128, "{%128,%129,%130,%131}, %132")
// clang-format on

}  // namespace nvfp4
