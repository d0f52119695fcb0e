#ifndef SHARD8_TESTS_CUDA_OWN_KERNELS_H_
#define SHARD8_TESTS_CUDA_OWN_KERNELS_H_

#include <cuda_runtime_api.h>

namespace shard8::testing {

// out = a * b for up to 256 elements, as a user would write it: with no header of shard8.
cudaError_t Multiply(cudaStream_t stream, const float* a, const float* b, float* out, int count);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_CUDA_OWN_KERNELS_H_
