// Included before a .cu file, this lets a host compiler build it for the simulated GPU.

#ifndef SHARD8_TESTS_CUDA_SIM_DEVICE_CODE_H_
#define SHARD8_TESTS_CUDA_SIM_DEVICE_CODE_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "tests/cuda_sim/grid.h"

// NOLINTBEGIN(clang-diagnostic-reserved-*)

// One block runs at a time, so its shared memory can be static.
#undef __shared__
#define __shared__ static
#undef __grid_constant__
#define __grid_constant__
#undef __launch_bounds__
#define __launch_bounds__(...)

// A macro, because the function of this name passes arguments without their sizes.
#define cudaLaunchKernelEx(config, kernel, argument) \
  ::shard8::sim::LaunchGrid(*(config), [argument] { (kernel)(argument); })

inline void __syncthreads() { shard8::sim::SyncBlock(); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = shard8::sim::ShareInWarp(mask, bits)[(threadIdx.x % 32) ^ distance];
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const auto& votes = shard8::sim::ShareInWarp(mask, vote ? 1 : 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = (uint64_t{high} << 32) | low;
  unsigned result = 0;
#pragma GCC unroll 4  // Selectors are mostly constants.
  for (int i = 0; i < 4; ++i) {
    result |= ((bytes >> ((selector >> (4 * i) & 7) * 8)) & 0xFF) << (8 * i);
  }
  return result;
}

inline float __fdividef(float a, float b) { return a / b; }
inline void __stwb(uint4* to, uint4 value) { *to = value; }
inline int __ffs(int value) { return __builtin_ffs(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

// NOLINTEND(clang-diagnostic-reserved-*)

// For integers only: atomics on floats would make sums depend on timing.
template <std::integral T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, std::max(*address, value));
}

template <std::integral T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

#endif  // SHARD8_TESTS_CUDA_SIM_DEVICE_CODE_H_
