#include "models/cuda/gpu_kernels.h"

namespace shard8::models {

const Kernels* CudaKernels() {
  static const GpuKernels kKernels;
  return &kKernels;
}

}  // namespace shard8::models
