// Float32 arithmetic that no compiler flag can change. The kernels use no other.
//
// --use_fast_math and --ftz make operators, comparisons and even intrinsics such as __fmul_rn flush
// subnormals to zero, and no macro reveals those flags. nvcc leaves inline PTX as it is, and ptxas never
// fuses an instruction that has a rounding mode.
#pragma once

#include <stdint.h>

namespace nvfp4::exact {

#define NVFP4_UNARY(name, instruction)                   \
  __device__ __forceinline__ float name(float a) {       \
    float result;                                        \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(a)); \
    return result;                                       \
  }

#define NVFP4_BINARY(name, instruction)                              \
  __device__ __forceinline__ float name(float a, float b) {          \
    float result;                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                                   \
  }

NVFP4_UNARY(abs, "abs.f32")
NVFP4_UNARY(reciprocal, "rcp.rn.f32")
NVFP4_BINARY(add, "add.rn.f32")
NVFP4_BINARY(subtract, "sub.rn.f32")
NVFP4_BINARY(multiply, "mul.rn.f32")
NVFP4_BINARY(divide, "div.rn.f32")
NVFP4_BINARY(min, "min.f32")
NVFP4_BINARY(max, "max.f32")

#undef NVFP4_UNARY
#undef NVFP4_BINARY

// Returns a * b + c, rounded once.
__device__ __forceinline__ float multiply_add(float a, float b, float c) {
  float result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

// The result is false if an operand is NaN.
__device__ __forceinline__ bool greater(float a, float b) {
  uint32_t result;
  asm("{ .reg .pred p; setp.gt.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }" : "=r"(result) : "f"(a), "f"(b));
  return result;
}

// These compare bits, which nvcc can still reason about. Values without a sign have their usual order, and
// every NaN and negative value lies above infinity.
__device__ __forceinline__ bool same_bits(float a, float b) {
  return __float_as_uint(a) == __float_as_uint(b);
}
__device__ __forceinline__ bool bits_at_most(float a, float b) {
  return __float_as_uint(a) <= __float_as_uint(b);
}

// Rounds to the nearest integer, with ties to even.
__device__ __forceinline__ uint32_t round_to_unsigned(float a) {
  uint32_t result;
  asm("cvt.rni.u32.f32 %0, %1;" : "=r"(result) : "f"(a));
  return result;
}

}  // namespace nvfp4::exact
