#include <cfloat>

#include "absl/status/status_macros.h"
#include "models/cuda/gpu_kernels.h"
#include "models/cuda/runs.h"

namespace shard8::models {
namespace {

using namespace gpu;

// A block for each row. One sweep finds the largest logit and the sum of the exponentials together,
// and keeps the row's start in registers. A longer row's remainder is read again, from its end: a
// block of 1,024 has its multiprocessor to itself, so all remainders fit in the L2 cache.
template <typename T, int N, int kThreadsPerRow>
struct CrossEntropyRows {
  static constexpr int kBlock = kThreadsPerRow;
  static constexpr int kKept = 4;  // Packs of each thread.
  static constexpr int kStride = kBlock * N;

  __device__ void Run() const {
    T* row = logits + int64_t{blockIdx.x} * width;
    const int first = static_cast<int>(threadIdx.x) * N;
    if (targets[blockIdx.x] == kNoTarget) {
      for (int at = first; at < width; at += kStride) StorePack(Pack<T, N>{}, row + at);
      if (threadIdx.x == 0) losses[blockIdx.x] = 0;
      return;
    }
    const auto target = static_cast<int>(targets[blockIdx.x]);
    const float target_logit = Widen(row[target]);
    Pack<T, N> kept[kKept] = {};
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (first + k * kStride < width) kept[k] = LoadPack<N>(row + first + k * kStride);
    }

    float max = -FLT_MAX;
    float sum = 0;
    const auto take = [&](const Floats<N>& values) {
      const float larger = Fold(max, values, Max());
      sum = Fold(sum * Exp(max - larger), values,
                 [&](float total, float x) { return total + Exp(x - larger); });
      max = larger;
    };
    int next = first + kKept * kStride;
#pragma unroll 2
    for (; next < width; next += kStride) take(Load<N>(row + next));
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (first + k * kStride < width) take(WidenAll(kept[k]));
    }
    const float own_max = max;
    max = BlockReduce<kBlock>(max, Max());
    sum = BlockReduce<kBlock>(sum * Exp(own_max - max), Plus());
    if (threadIdx.x == 0) losses[blockIdx.x] = logf(sum) + (max - target_logit);

    const float scale = 1 / (sum * divisor);
    const auto store_gradient = [&](Floats<N> values, int at) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        values[j] = (Exp(values[j] - max) - (at + j == target ? sum : 0)) * scale;
      }
      Store(values, row + at);
    };
    for (next -= kStride; next >= first + kKept * kStride; next -= kStride) {
      store_gradient(Load<N>(row + next), next);
    }
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (first + k * kStride < width) store_gradient(WidenAll(kept[k]), first + k * kStride);
    }
  }

  T* logits;
  const uint32_t* targets;
  float* losses;
  int width;
  float divisor;
};

struct AddMean {
  __device__ void Run() const {
    double sum = 0;
    for (int64_t i = threadIdx.x; i < count; i += kThreads) sum += values[i];
    sum = BlockReduce(sum, Plus());
    if (threadIdx.x == 0) *total += static_cast<float>(sum / divisor);
  }

  const float* values;
  int64_t count;
  double divisor;
  float* total;
};

}  // namespace

absl::Status GpuKernels::CrossEntropy(Stream& stream, const CrossEntropyArgs& args) const {
  const int64_t rows = args.targets.count;
  const auto width = static_cast<int>(args.logits.count / rows);
  ABSL_ASSIGN_OR_RETURN(const View losses, stream.Scratch(DType::kF32, rows));
  const auto by_row = [&]<typename T, int N>(T, PackSize<N>) {
    using Small = CrossEntropyRows<T, N, kThreads>;
    const auto launch = [&]<typename Kernel>(Kernel) {
      return Launch(stream, rows,
                    Kernel{args.logits.as<T>(), args.targets.as<uint32_t>(), losses.as<float>(),
                           width, static_cast<float>(args.divisor)});
    };
    return width <= Small::kKept * Small::kStride ? launch(Small{})
                                                  : launch(CrossEntropyRows<T, N, 1024>{});
  };
  ABSL_RETURN_IF_ERROR(WithRowPacks(args.logits.dtype, width, Aligned({args.logits.data}), by_row));
  return Launch(stream, 1, AddMean{losses.as<float>(), rows, args.divisor, args.loss});
}

}  // namespace shard8::models
