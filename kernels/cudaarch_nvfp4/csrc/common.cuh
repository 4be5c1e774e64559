// What every kernel's file uses.
//
// There is no host code here. Python finds each kernel by its name and launches it. Any
// number that both sides depend on is a template argument or a launch bound, so that it is written only once.
#pragma once

#include <stdint.h>

// Instantiates a kernel template, without repeating its parameters.
#define NVFP4_INSTANTIATE(...) template __global__ decltype(__VA_ARGS__) __VA_ARGS__

// Instantiates a product kernel of one shape for both 16-bit types.
#define NVFP4_INSTANTIATE_16_BIT(kernel, ...)       \
  NVFP4_INSTANTIATE(kernel<BFloat16, __VA_ARGS__>); \
  NVFP4_INSTANTIATE(kernel<Float16, __VA_ARGS__>)

namespace nvfp4 {

constexpr int kWarp = 32;

__host__ __device__ constexpr uint64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

}  // namespace nvfp4
