#ifndef SHARD8_TESTS_CUDA_SIM_TENSOR_CORES_H_
#define SHARD8_TESTS_CUDA_SIM_TENSOR_CORES_H_

#include <cstdint>

namespace shard8::sim {

// The sum of products of FP8 values, by a model of Hopper's tensor cores. They take 32 products at
// a time, and cut those and the running sum to 13 bits below the largest exponent among them. The
// new sum is cut likewise.
float ReducedPrecisionDot(const float* a, const float* b, int64_t count);

float FullPrecisionDot(const float* a, const float* b, int64_t count);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_TENSOR_CORES_H_
