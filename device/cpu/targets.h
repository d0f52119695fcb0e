// Chooses the instruction sets that kernels are compiled for. Include it before any Highway header.

#ifndef SHARD8_DEVICE_CPU_TARGETS_H_
#define SHARD8_DEVICE_CPU_TARGETS_H_

// On x86-64 this leaves the baseline, AVX2 and AVX-512. The others would triple the build time and
// add no instruction that we use. Kernels keep vectors in arrays and lambdas, which rules out SVE.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE)

#endif  // SHARD8_DEVICE_CPU_TARGETS_H_
