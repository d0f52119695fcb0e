// The table of the model's kernels, and those that only map elements.

#include "models/cuda/gpu_kernels.h"
#include "models/cuda/runs.h"

namespace shard8::models {
namespace {

using namespace gpu;

struct AddOp {
  template <int N>
  __device__ void At(int64_t i) const {
    to[i] += from[i];
  }

  const float* from;
  float* to;
};

template <typename T>
struct ScaleOp {
  template <int N>
  __device__ void At(int64_t i) const {
    Store(Map([&](float value) { return value * factor; }, Load<N>(values + i)), values + i);
  }

  T* values;
  float factor;
};

}  // namespace

absl::Status GpuKernels::Add(Stream& stream, View from, View to) const {
  return LaunchElementwise<1>(stream, to.count, false, AddOp{from.as<float>(), to.as<float>()});
}

absl::Status GpuKernels::Scale(Stream& stream, View values, float factor) const {
  return WithActivationType(values.dtype, [&]<typename T>(T) {
    return LaunchElementwise<kPackOf<T>>(stream, values.count, Aligned({values.data}),
                                         ScaleOp<T>{values.as<T>(), factor});
  });
}

const Kernels* CudaKernels() {
  static const GpuKernels kKernels;
  return &kKernels;
}

}  // namespace shard8::models
