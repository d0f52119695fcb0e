// How the model's GPU kernels read and write matrices: in runs of eight elements of a row.

#ifndef SHARD8_MODELS_CUDA_RUNS_H_
#define SHARD8_MODELS_CUDA_RUNS_H_

#include <initializer_list>
#include <type_traits>

#include "device/cuda/kernel_support.h"
#include "fp8/cuda/tile_writer.h"
#include "models/kernels.h"

namespace shard8::models::gpu {

using namespace cuda;

inline constexpr int kRun = fp8::kRunLength;
using Values = Floats<kRun>;

// Whether all runs of these matrices are whole and aligned.
inline bool ArePacked(std::initializer_list<Rows> matrices) {
  return std::all_of(matrices.begin(), matrices.end(), [](const Rows& rows) {
    return (rows.width | rows.stride) % kRun == 0 && Aligned({rows.data});
  });
}

// Elements past the end of the row read as zero.
template <typename T>
__device__ Pack<T, kRun> LoadRun(const Rows& rows, int64_t row, int64_t col, bool packed) {
  return LoadSome<kRun>(rows.row<T>(row) + col, packed, rows.width - col);
}

// One thread's part in writing an `Output`, tile by tile. Every block has `fp8::kTileThreads`.
template <typename T, int kRows = 128>
class Sink {
 public:
  using Memory = typename fp8::TileWriter<kRows>::Memory;
  static constexpr bool kCasts = std::is_same_v<T, Bf16>;

  __device__ Sink(const Rows& wide, const fp8::CastTarget& cast, bool packed, Memory& memory)
      : wide_(wide), packed_(packed), writer_(cast, memory) {}

  __device__ void Put(int64_t row, int64_t col, const Values& values) {
    const Pack<T, kRun> rounded = NarrowAll<T>(values);
    if (!wide_.empty()) StoreSome(rounded, wide_.row<T>(row) + col, packed_, wide_.width - col);
    if constexpr (kCasts) writer_.Put(row, col, WidenAll(rounded).items);
  }

  __device__ void Flush(const fp8::Tile<kRows>& tile) {
    if constexpr (kCasts) writer_.Flush(tile);
  }

  __device__ void Finish() const {
    if constexpr (kCasts) writer_.Finish();
  }

 private:
  const Rows& wide_;
  const bool packed_;
  fp8::TileWriter<kRows> writer_;
};

// By the GPU's own instruction. Its relative error grows with |x|, where a sigmoid or a softmax no
// longer feels it.
__device__ inline float Exp(float x) { return exp2f(x * 1.44269504F); }

// Launches `make(type)` over `count` elements in rows of `width`.
template <typename Make>
absl::Status LaunchOverRows(Stream& stream, DType dtype, int64_t count, int64_t width, bool aligned,
                            const Make& make) {
  return WithActivationType(dtype, [&](auto type) {
    constexpr int kSize = kPackOf<decltype(type)>;
    return LaunchElementwise<kSize>(stream, count, aligned && width % kSize == 0, make(type));
  });
}

}  // namespace shard8::models::gpu

#endif  // SHARD8_MODELS_CUDA_RUNS_H_
