// Lets your CUDA kernel write its result as FP8, with the transpose and the amax, so that the
// result never passes through memory in a wider type. examples/fused_cast.cu shows how. Take the
// `CastTarget` as a `const __grid_constant__` argument, and give nvcc --expt-relaxed-constexpr.

#ifndef SHARD8_FP8_CUDA_TILE_WRITER_H_
#define SHARD8_FP8_CUDA_TILE_WRITER_H_

#include <cstdint>

#include "fp8/cast_target.h"
#include "fp8/cuda/encoder.h"
#include "fp8/cuda/tile_bytes.h"

namespace shard8::fp8 {

inline constexpr int kTileThreads = gpu::kBlockThreads;  // In each block of the kernel.
inline constexpr int kRunLength = 8;  // A thread casts this many neighbours in a row at a time.

// The part of a matrix that a block casts at a time. `kRows` is 128, 64 or 32.
template <int kRows = 128>
struct Tile {
  static constexpr int kCols = gpu::TileBytes<kRows>::kCols;
  static constexpr int kRunsPerThread = kRows * kCols / kRunLength / kTileThreads;

  SHARD8_HOST_DEVICE static int64_t Count(int64_t rows, int64_t cols) {
    return (rows + kRows - 1) / kRows * ((cols + kCols - 1) / kCols);
  }

  // Tile number `index` of a matrix with `cols` columns.
  __device__ static Tile At(uint32_t index, int64_t cols) {
    const auto across = static_cast<uint32_t>((cols + kCols - 1) / kCols);
    return {int64_t{index / across} * kRows, int64_t{index % across} * kCols};
  }

  // Where this thread's runs start, which may be outside the matrix. A warp has 64 columns of 32
  // rows, and takes four rows at a time.
  __device__ int64_t row(int run) const {
    return top + (threadIdx.x / 32 / (kCols / 64) * 32 + run * 4 + threadIdx.x % 32 / 8);
  }
  __device__ int64_t col() const {
    return left + (threadIdx.x / 32 % (kCols / 64) * 64 + threadIdx.x % 8 * kRunLength);
  }

  // Calls `body(row, col)` for each of those runs that starts inside the matrix.
  template <typename Body>
  __device__ void ForEachRun(int64_t rows, int64_t cols, const Body& body) const {
#pragma unroll 1
    for (int run = 0; run < kRunsPerThread && row(run) < rows && col() < cols; ++run) {
      body(row(run), col());
    }
  }

  int64_t top = 0;
  int64_t left = 0;
};

// One thread's part in casting a matrix. The grid is one-dimensional, and puts each run once. With
// an empty target, every call does nothing.
template <int kRows = 128>
class TileWriter {
 public:
  using Memory = gpu::TileBytes<kRows>;  // 16 KiB. Declare it `__shared__`.

  __device__ TileWriter(const CastTarget& target, Memory& memory)
      : target_(target),
        memory_(memory),
        encoder_(target),
        scale_(target.empty() ? 0 : target.scale.Resolve()) {}

  // Casts a run of the block's tile. Values past the end of the row are ignored.
  __device__ void Put(int64_t row, int64_t col, const float (&values)[kRunLength]) {
    if (target_.empty()) return;
    const int64_t room = target_.to.cols - col;
    float run[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run[i] = values[i];
    if (room < kRunLength) {
#pragma unroll
      for (int i = 1; i < kRunLength; ++i) run[i] = i < static_cast<int>(room) ? run[i] : 0;
    }
    memory_.Put(static_cast<uint32_t>(row) % kRows, static_cast<uint32_t>(col) % Memory::kCols,
                encoder_.Encode(run, row * target_.to.cols + col, [&](int) { return scale_; }));
  }

  // Writes the tile's bytes, and its transpose if the tensor has one. All threads call this.
  __device__ void Flush(const Tile<kRows>& tile) {
    if (target_.empty()) return;
    __syncthreads();
    memory_.Store(target_.to, tile.top, tile.left);
    if (target_.to.transposed.count > 0) memory_.StoreTransposed(target_.to, tile.top, tile.left);
    __syncthreads();
  }

  // Writes the scale and the amax. All threads call this once, after their last tile, in block 0
  // and in every other block that had a tile.
  __device__ void Finish() const {
    if (!target_.empty()) encoder_.Publish(target_.to.rows * target_.to.cols, scale_);
  }

 private:
  const CastTarget& target_;
  Memory& memory_;
  gpu::Encoder encoder_;
  const float scale_;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_CUDA_TILE_WRITER_H_
