// What the model's kernels take from `Stream::Scratch`. The kernels and the planner both read these
// sizes, so they need no back end to be linked.

#ifndef SHARD8_MODELS_SCRATCH_H_
#define SHARD8_MODELS_SCRATCH_H_

#include <algorithm>
#include <cstdint>

#include "device/matmul.h"
#include "models/kernels.h"

namespace shard8::models {

// The padded sizes of one CPU thread's FP32 temporaries for attention.
struct CpuAttentionPlan {
  static constexpr int64_t kMaxTile = 64;

  // Heads are padded to `cols`: two vectors, which hold at most 32 floats.
  explicit CpuAttentionPlan(const AttentionShape& shape, int64_t cols = 32)
      : keys(RoundUp(shape.length, 2)),
        dim(RoundUp(shape.head_dim, cols)),
        // A small tile computes fewer masked scores; a large one reads the keys less often.
        tile(shape.length <= 512 ? kMaxTile / 2 : kMaxTile),
        tasks(shape.sequences * shape.key_heads) {}

  int64_t floats() const { return 4 * (keys + tile) * dim + 5 * keys * tile / 2; }
  int64_t FloatsFor(int64_t threads) const { return floats() * std::min(threads, tasks); }

  int64_t keys, dim, tile, tasks;
};

// For the norm's backward and the loss, each CPU thread keeps a row of this many floats.
constexpr int64_t CpuRowFloats(int64_t width) { return RoundUp(width, 16); }

// How a GPU cuts attention, and where in `memory` its temporaries lie. A tile of queries meets only
// the keys up to its last position.
struct GpuAttentionPlan {
  GpuAttentionPlan(const AttentionShape& shape, DType dtype, bool backward, View memory = {})
      // Eight tiles skip most of the masked half, and each costs its own launches.
      : positions(std::min(shape.length, RoundUp(CeilDiv(shape.length, 8), 256))),
        rows(positions * shape.heads / shape.key_heads),
        items(std::clamp<int64_t>((64 << 20) / (rows * shape.length), 1,
                                  shape.sequences * shape.key_heads)) {
    const auto take = [&](DType type, int64_t height, int64_t width) {
      const View view = {memory.empty() ? nullptr : memory.Slice(bytes, 0).data, type,
                         items * height * width};
      bytes += RoundUp(view.bytes(), kAlignment);
      return Matrix{view, height, width};
    };
    for (Matrix* queries : {&q, &y}) *queries = take(dtype, rows, shape.head_dim);
    for (Matrix* keys : {&k, &v}) *keys = take(dtype, shape.length, shape.head_dim);
    s = take(DType::kF32, rows, shape.length);
    p = take(dtype, rows, shape.length);
    if (!backward) return;
    dp = take(DType::kF32, rows, shape.length);
    ds = take(dtype, rows, shape.length);
    for (View* keys : {&part, &dk, &dv}) {
      *keys = take(DType::kF32, shape.length, shape.head_dim).view;
    }
  }

  int64_t positions;  // In a tile.
  int64_t rows;       // Its queries, over all heads that share a key head.
  int64_t items;      // Pairs of a sequence and a key head whose scores are held at once.
  int64_t bytes = 0;
  Matrix q, k, v, y, s, p, dp, ds;
  View part, dk, dv;
};

// On a GPU, the norm's backward keeps a row of sums for each band of tokens.
inline constexpr int kBandRows = 32;
constexpr int64_t GpuNormFloats(int64_t rows, int64_t width) {
  return CeilDiv(rows, kBandRows) * RoundUp(width, 8);
}

// The most that cuDNN 9.19 takes on an H100, which is for the backward. It keeps a float for each
// query, and either FP32 sums of the queries' gradient or, to be deterministic, the gradient of all
// scores. Where heads share a key head, it also keeps the keys' and values' gradients for each
// head.
constexpr int64_t CudnnWorkspaceBytes(const AttentionShape& shape, bool deterministic) {
  const int64_t heads = shape.sequences * shape.heads;
  const int64_t floats = 4 * heads * shape.length * shape.head_dim;
  const int64_t padded = RoundUp(shape.length, 128);
  return 4 * heads * shape.length + (deterministic ? 2 * heads * padded * padded : floats) +
         (shape.heads == shape.key_heads ? 0 : floats) + 16 * kAlignment;
}

}  // namespace shard8::models

#endif  // SHARD8_MODELS_SCRATCH_H_
