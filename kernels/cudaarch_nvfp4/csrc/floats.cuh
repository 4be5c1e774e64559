// Converts bf16, fp16, fp32 and E4M3 values. The first three are handled as the 32-bit words that hold them.
#pragma once

#include <stdint.h>

#include "exact.cuh"

namespace nvfp4 {

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr int kPerWord = 2;
  static constexpr int kExponentBits = 8;
  static constexpr float kMax = 0x1.FEp127f;

  static __device__ __forceinline__ float unpack(uint32_t word, int i) {
    return __uint_as_float(i ? word & 0xFFFF0000u : word << 16);
  }

  static __device__ __forceinline__ uint32_t pack(const float* v) {
    uint32_t word = 0;
#if CUDAARCH_HAS_BF16
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(v[0]), "f"(v[1]));
#else
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t bits = __float_as_uint(v[i]);
      const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
      word |= (is_nan ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16) << 16 * i;
    }
#endif
    return word;
  }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr int kPerWord = 2;
  static constexpr int kExponentBits = 5;
  static constexpr float kMax = 65504.0f;

  static __device__ __forceinline__ float unpack(uint32_t word, int i) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(word >> 16 * i)));
    return value;
  }

  static __device__ __forceinline__ uint32_t pack(const float* v) {
    uint32_t word;
    asm("{ .reg .b16 lo, hi; cvt.rn.f16.f32 lo, %1; cvt.rn.f16.f32 hi, %2; mov.b32 %0, {lo, hi}; }"
        : "=r"(word)
        : "f"(v[0]), "f"(v[1]));
    return word;
  }
};

struct Float32 {
  using Bits = uint32_t;
  static constexpr int kPerWord = 1;
  static constexpr int kExponentBits = 8;
  static constexpr float kMax = 0x1.FFFFFEp127f;

  static __device__ __forceinline__ float unpack(uint32_t word, int) { return __uint_as_float(word); }
  static __device__ __forceinline__ uint32_t pack(const float* v) { return __float_as_uint(v[0]); }
};

constexpr float kSmallestNormal = 0x1p-126f;

__device__ __forceinline__ bool is_positive_normal(float value) {
  return exact::bits_at_most(kSmallestNormal, value) && exact::bits_at_most(value, Float32::kMax);
}

// Magnitudes compare as integer keys: a value's bits, moved to the top of a word with the sign
// shifted out. Infinity and NaN have the largest keys, unless `offset` makes them overflow.
template <class T>
__device__ __forceinline__ uint32_t max_key(uint32_t key, uint32_t word, uint32_t offset = 0) {
  key = max(key, (word << 1) + offset);
  return T::kPerWord == 2 ? max(key, (word << 17) + offset) : key;
}

template <class T>
__device__ __forceinline__ float key_magnitude(uint32_t key) {
  return T::unpack(key >> 1, T::kPerWord - 1);
}

constexpr float kE4m3Max = 448.0f;
constexpr uint32_t kE4m3Nan = 0x7F;

// `value` must be between 0 and 448.
__device__ __forceinline__ uint32_t encode_e4m3(float value) {
#if CUDAARCH_HAS_FP8
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
  return pair;
#else
  if (exact::greater(0x1p-6f, value)) return exact::round_to_unsigned(exact::multiply(value, 0x1p9f));
  const uint32_t bits = __float_as_uint(value);
  return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
#endif
}

#if CUDAARCH_HAS_FP8
__device__ __forceinline__ uint32_t e4m3_to_halves(uint16_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
#endif

// Decodes byte `i` of a pair of scales.
__device__ __forceinline__ float decode_e4m3(uint16_t pair, int i) {
#if CUDAARCH_HAS_FP8
  return Float16::unpack(e4m3_to_halves(pair), i);
#else
  const int32_t top = static_cast<uint32_t>(pair) << (24 - 8 * i);
  const float value = exact::multiply(__uint_as_float((top >> 4) & 0x87F00000u), 0x1p120f);
  return exact::greater(exact::abs(value), kE4m3Max) ? __uint_as_float(0x7FFFFFFF) : value;
#endif
}

}  // namespace nvfp4
