// Wraps the tensor-core and cp.async instructions of the product kernels. They need the `bf16` feature.
#pragma once

#include <stdint.h>

#include <type_traits>

#include "../floats.cuh"

namespace nvfp4 {

template <class T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

// Computes sums[16 x 8] += a[16 x 16] * b[16 x 8]
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NVFP4_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBFloat16<T>) {
    NVFP4_MMA("bf16");
  } else {
    NVFP4_MMA("f16");
  }
#undef NVFP4_MMA
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (kIsBFloat16<T>) {
    // Ampere and Ada have fma but no mul for bf16. Adding -0 leaves every product unchanged.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  }
  return product;
}

// Returns half `i` of a pair in both halves. In this form ptxas folds it into the next instruction.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int i) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[i]));
  return pair;
}

// Takes the bits of `a` where `mask` is set, and those of `b` elsewhere. Written in C++, this would compile
// to two instructions.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

// __byte_perm would first mask a selector that is not a constant.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// Returns its argument, which then stays in a register. ptxas would otherwise work out cheap values again in
// every turn of a loop, but it cannot see through a shuffle.
__device__ __forceinline__ uint32_t computed_once(uint32_t value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Returns the kernel's dynamic shared memory. Without the shuffle, ptxas reads its address from a slow
// special register in every turn of a loop.
template <class Memory>
__device__ __forceinline__ Memory& shared_memory() {
  extern __shared__ __align__(1024) uint8_t shared[];
  return *static_cast<Memory*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(shared), 0)));
}

// Starts a 16-byte copy to shared memory. If `present` is false, it writes zeros and reads nothing.
__device__ __forceinline__ void copy_vector(uint32_t target, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// Starts a copy of up to four bytes, which it pads with zeros to a word.
__device__ __forceinline__ void copy_word(uint32_t target, const void* source, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's cp.async groups are still in flight.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace nvfp4
