#include <algorithm>
#include <bit>

#include "absl/status/status_macros.h"
#include "models/cuda/gpu_kernels.h"
#include "models/cuda/runs.h"

namespace shard8::models {
namespace {

using namespace gpu;

template <typename T>
struct EmbedOp {
  template <int N>
  __device__ void At(int64_t i) const {
    StorePack(LoadPack<N>(table + tokens[i / width] * width + i % width), y + i);
  }

  const uint32_t* tokens;
  const T* table;
  T* y;
  int64_t width;
};

// Tokens are dealt to `owners` warps for each stripe of columns. A warp reads all tokens once, and
// adds the rows of its own in order, which needs no atomics and gives the same bits in every run.
template <typename T, int N>
struct EmbedGradient {
  __device__ void Run() const {
    const auto owner = static_cast<uint32_t>(GlobalWarp() % owners);
    const int64_t stripe = GlobalWarp() / owners * kWarp * N;
    const int64_t col = stripe + int64_t{Lane()} * N;
    if (stripe >= width) return;
    float* held = nullptr;  // The row whose sum is in `sum`. A frequent token often comes next.
    Floats<N> sum = {};
    for (int64_t base = 0; base < count; base += kWarp) {
      const int64_t own = base + Lane();
      uint32_t mine =
          __ballot_sync(kAllLanes, own < count && (tokens[own] & (owners - 1)) == owner &&
                                       tokens[own] != pad_token);
      for (; mine != 0 && col < width; mine &= mine - 1) {
        const int64_t position = base + __ffs(static_cast<int>(mine)) - 1;
        float* const row = table_gradient + tokens[position] * width + col;
        if (row != held) {
          if (held != nullptr) Store(sum, held);
          sum = Load<N>(held = row);
        }
        sum = Map(Plus(), sum, Load<N>(dy + position * width + col));
      }
    }
    if (held != nullptr) Store(sum, held);
  }

  const uint32_t* tokens;
  const T* dy;
  float* table_gradient;
  int64_t count, width, pad_token;
  uint32_t owners;  // A power of two.
};

}  // namespace

absl::Status GpuKernels::Embed(Stream& stream, View tokens, View table, View y) const {
  const int64_t width = y.count / tokens.count;
  return LaunchOverRows(stream, y.dtype, y.count, width, Aligned({table.data, y.data}),
                        [&]<typename T>(T) {
                          return EmbedOp<T>{tokens.as<uint32_t>(), table.as<T>(), y.as<T>(), width};
                        });
}

absl::Status GpuKernels::EmbedBackward(Stream& stream, const EmbeddingGradientArgs& args) const {
  if (!args.accumulate) {
    ABSL_RETURN_IF_ERROR(stream.Zero(args.table_gradient));
  }
  const int64_t count = args.tokens.count;
  const int64_t width = args.dy.count / count;
  const auto owners = std::bit_floor(static_cast<uint32_t>(std::min<int64_t>(count, 512)));
  const bool aligned = Aligned({args.dy.data, args.table_gradient.data});
  return WithRowPacks(args.dy.dtype, width, aligned, [&]<typename T, int N>(T, PackSize<N>) {
    return Launch(
        stream, CeilDiv(owners * CeilDiv(width, kWarp * N), kWarps),
        EmbedGradient<T, N>{args.tokens.as<uint32_t>(), args.dy.as<T>(),
                            args.table_gradient.as<float>(), count, width, args.pad_token, owners});
  });
}

}  // namespace shard8::models
