// Decodes weights for the tensor cores, into pairs of bf16 or fp16. A code times its block's scale is exact
// in both types.
//
// Each code's bits are only moved into the low exponent bits and the top mantissa bit, so the values are too
// small by a power of two. kScaleGain puts most of that factor into the block's scale, and kSumGain applies
// the rest to the final sum.
#pragma once

#include <stdint.h>

#include "../floats.cuh"
#include "mma.cuh"

namespace nvfp4 {

// This is a pair of 2^118 in bf16, or of 2^7 in fp16.
template <class T>
constexpr uint32_t kScaleGain = kIsBFloat16<T> ? 0x7A807A80 : 0x58005800;
template <class T>
constexpr float kSumGain = kIsBFloat16<T> ? 0x1p8f : 0x1p7f;

// Decodes two blocks' scales into a pair of T, multiplied by kScaleGain.
template <class T>
__device__ __forceinline__ uint32_t raise_scales(uint16_t scales) {
#if CUDAARCH_HAS_FP8
  if constexpr (!kIsBFloat16<T>) return multiply_pairs<T>(e4m3_to_halves(scales), kScaleGain<T>);
#endif
  const float values[2] = {decode_e4m3(scales, 0), decode_e4m3(scales, 1)};
  return multiply_pairs<T>(T::pack(values), kScaleGain<T>);
}

// Decodes eight codes into four pairs of T, in which pair i holds nibbles i and i + 4.
template <class T>
__device__ __forceinline__ uint4 spread(uint32_t word) {
  // Each select puts the sign and magnitude bits of two pairs at the right distance from each other.
  if constexpr (kIsBFloat16<T>) {
    constexpr uint32_t kSigns = 0x88008800, kPair = 0x81C081C0;
    const uint32_t low = select_bits(kSigns, word << 8, word << 2);
    const uint32_t high = select_bits(kSigns, word, word >> 6);
    return {low << 4 & kPair, low & kPair, high << 4 & kPair, high & kPair};
  } else {
    constexpr uint32_t kSigns = 0x80808080, kPair = 0x8E008E00;
    const uint32_t even = select_bits(kSigns, word << 4, word << 1);
    const uint32_t odd = select_bits(kSigns, word, word >> 3);
    return {even << 8 & kPair, odd << 8 & kPair, even & kPair, odd & kPair};
  }
}

// Decodes each of eight bytes into one pair of T, with the even element first. This takes three instructions
// a word more than `spread`, and saves reordering x to match.
template <class T>
__device__ __forceinline__ void spread_bytes(uint32_t (&pairs)[8], uint2 bytes, bool hi_first) {
  const uint32_t low_nibbles = select_bits(0x0F0F0F0F, bytes.x, bytes.y << 4);
  const uint32_t high_nibbles = select_bits(0x0F0F0F0F, bytes.x >> 4, bytes.y);
  const uint32_t first_halves = hi_first ? 0x1054 : 0x5410;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 v = spread<T>(permute_bytes(low_nibbles, high_nibbles, first_halves + half * 0x2222));
    pairs[half * 2] = v.x, pairs[half * 2 + 4] = v.y, pairs[half * 2 + 1] = v.z, pairs[half * 2 + 5] = v.w;
  }
}

}  // namespace nvfp4
