#include <cuda_runtime.h>

#include "tests/cuda/own_kernels.h"

namespace shard8::testing {
namespace {

struct Operands {
  const float *a, *b;
  float* out;
  unsigned count;
};

__global__ void MultiplyKernel(Operands operands) {
  const unsigned i = threadIdx.x;
  if (i < operands.count) operands.out[i] = operands.a[i] * operands.b[i];
}

}  // namespace

cudaError_t Multiply(cudaStream_t stream, const float* a, const float* b, float* out, int count) {
  const cudaLaunchConfig_t config = {dim3(1), dim3(256), 0, stream, nullptr, 0};
  const Operands operands = {a, b, out, static_cast<unsigned>(count)};
  return cudaLaunchKernelEx(&config, MultiplyKernel, operands);
}

}  // namespace shard8::testing
