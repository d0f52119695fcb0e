#include "models/cuda/gpu_kernels.h"
#include "models/cuda/runs.h"

namespace shard8::models {
namespace {

using namespace gpu;

// One half of a head after the rotation. `direction` is 1 or -1, and opposite for the two halves.
template <int N>
__device__ Floats<N> Turn(const Floats<N>& own, const Floats<N>& other, const float* angles,
                          int64_t half, float direction) {
  return Map(
      [=](float x, float y, float cos, float sin) { return x * cos + y * (sin * direction); }, own,
      other, Load<N>(angles), Load<N>(angles + half));
}

// Counts the pairs of [token, query heads and then key heads, half a head].
template <typename T>
struct RopeOp {
  template <int N>
  __device__ void At(int64_t index) const {
    const int64_t half = shape.head_dim / 2;
    const int64_t head = index / half % (shape.heads + shape.key_heads);
    const int64_t token = index / half / (shape.heads + shape.key_heads);
    T* x = head < shape.heads ? q.row<T>(token) + head * shape.head_dim
                              : k.row<T>(token) + (head - shape.heads) * shape.head_dim;
    x += index % half;
    const float* angles = table + token % shape.length * shape.head_dim + index % half;
    const Floats<N> first = Load<N>(x);
    const Floats<N> second = Load<N>(x + half);
    const Floats<N> new_first = Turn(first, second, angles, half, -sign);
    Store(Turn(second, first, angles, half, sign), x + half);
    Store(new_first, x);
  }

  AttentionShape shape;
  const float* table;
  float sign;
  Rows q, k;
};

// A block takes the tile with its number from the queries, and from the keys and the values if they
// have one.
struct RopeAndCast {
  // `within` is the column's place in its head.
  template <int N>
  __device__ Floats<N> Rotated(const Bf16* own, const float* angles, uint32_t within) const {
    const bool second = within >= half;
    return Turn(Load<N>(own), Load<N>(second ? own - half : own + half),
                angles + (second ? within - half : within), half, second ? sign : -sign);
  }

  __device__ Values RunAt(int part, int64_t row, int64_t col) const {
    const Rows& rows = parts[part];
    if (part == 2) return WidenAll(LoadRun<Bf16>(rows, row, col, packed));
    const Bf16* own = rows.row<Bf16>(row) + col;
    const float* angles = table + int64_t{static_cast<uint32_t>(row) % length} * 2 * half;
    const auto first = static_cast<uint32_t>(col);
    if (packed) return Rotated<kRun>(own, angles, first % (2 * half));
    Values values = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (col + i < rows.width) {
        values[i] = Rotated<1>(own + i, angles, (first + i) % (2 * half))[0];
      }
    }
    return values;
  }

  __device__ void Run() const {
    __shared__ fp8::TileWriter<>::Memory memory;
#pragma unroll 1
    for (int part = 0; part < 3; ++part) {
      const Rows& rows = parts[part];
      if (blockIdx.x >= fp8::Tile<>::Count(rows.count, rows.width)) return;
      fp8::TileWriter<> writer(casts[part], memory);
      const auto tile = fp8::Tile<>::At(blockIdx.x, rows.width);
      tile.ForEachRun(rows.count, rows.width, [&](int64_t row, int64_t col) {
        writer.Put(row, col, WidenAll(NarrowAll<Bf16>(RunAt(part, row, col))).items);
      });
      writer.Flush(tile);
      writer.Finish();
    }
  }

  Rows parts[3];
  fp8::CastTarget casts[3];
  const float* table;
  uint32_t length, half;
  float sign;
  bool packed;
};

}  // namespace

absl::Status GpuKernels::Rope(Stream& stream, const AttentionShape& shape, const float* table,
                              bool inverse, const Qkv& qkv,
                              absl::Span<const fp8::CastTarget> casts) const {
  const int64_t half = shape.head_dim / 2;
  const float sign = inverse ? -1 : 1;
  const bool packed = half % kRun == 0 && Aligned({table}) && ArePacked({qkv.q, qkv.k, qkv.v});
  if (!casts.empty()) {
    return Launch(stream, fp8::Tile<>::Count(qkv.q.count, qkv.q.width),
                  RopeAndCast{{qkv.q, qkv.k, qkv.v},
                              {casts[0], casts[1], casts[2]},
                              table,
                              static_cast<uint32_t>(shape.length),
                              static_cast<uint32_t>(half),
                              sign,
                              packed});
  }
  const int64_t pairs = shape.sequences * shape.length * (shape.heads + shape.key_heads) * half;
  return LaunchOverRows(stream, qkv.q.dtype, pairs, half, packed,
                        [&]<typename T>(T) { return RopeOp<T>{shape, table, sign, qkv.q, qkv.k}; });
}

}  // namespace shard8::models
