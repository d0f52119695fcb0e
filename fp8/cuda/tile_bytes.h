// Not public. How every GPU kernel stores a tile of FP8 and its transpose.

#ifndef SHARD8_FP8_CUDA_TILE_BYTES_H_
#define SHARD8_FP8_CUDA_TILE_BYTES_H_

#include <cstdint>

#include "fp8/cuda/encoder.h"

namespace shard8::fp8::gpu {

inline constexpr int kTileElements = 128 * 128;

// A tile's codes in shared memory. From there both the matrix and its transpose go to device memory
// 16 bytes at a time. Rows and columns count from the tile's corner, which is at `top` and `left`.
template <int kRows>
class TileBytes {
 public:
  static constexpr int kCols = kTileElements / kRows;
  static_assert(kRows == 32 || kRows == 64 || kRows == 128);

  // `col` is a multiple of the codes' number.
  template <typename Codes>
  __device__ void Put(int row, int col, Codes codes) {
    *reinterpret_cast<Codes*>(&bytes_[Place(row, col)]) = codes;
  }

  // All threads call these two, after a barrier.
  __device__ void Store(const Tensor& to, int64_t top, int64_t left) const {
    auto* const matrix = static_cast<uint8_t*>(to.bytes.data);
    const bool aligned = (reinterpret_cast<uintptr_t>(matrix) | to.cols) % 16 == 0;
#pragma unroll
    for (int i = 0; i < kTileElements; i += 16 * kBlockThreads) {
      const int row = (i + 16 * threadIdx.x) / kCols;
      const int col = (i + 16 * threadIdx.x) % kCols;
      if (top + row >= to.rows || left + col >= to.cols) continue;
      Write(*reinterpret_cast<const uint4*>(&bytes_[Place(row, col)]),
            matrix + (top + row) * to.cols + left + col, aligned, to.cols - left - col);
    }
  }

  // A thread turns 16 rows of 4 columns. Rows past the matrix's last become its zero padding.
  __device__ void StoreTransposed(const Tensor& to, int64_t top, int64_t left) const {
    const int row = threadIdx.x % kGroups * 16;
    const int col = threadIdx.x / kGroups * 4;
    const int64_t rows_left = to.rows - top - row;
    if (rows_left <= 0) return;
    uint32_t words[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      words[i] =
          i < rows_left ? *reinterpret_cast<const uint32_t*>(&bytes_[Place(row + i, col)]) : 0;
    }
    auto* const transpose = static_cast<uint8_t*>(to.transposed.data);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (left + col + j >= to.cols) return;
      const auto four = [&](int i) {
        const uint32_t pick = 0x40 + 0x11 * j;
        return __byte_perm(__byte_perm(words[i], words[i + 1], pick),
                           __byte_perm(words[i + 2], words[i + 3], pick), 0x5410);
      };
      Write({four(0), four(4), four(8), four(12)},
            transpose + (left + col + j) * to.padded_rows() + top + row,
            reinterpret_cast<uintptr_t>(transpose) % 16 == 0, 16);
    }
  }

 private:
  static constexpr int kGroups = kRows / 16;

  // Permutes the 16-byte pieces of each 128, so that no access of a warp meets a bank twice: by the
  // row's group of 16 for `StoreTransposed`, and by its parity for `Put`.
  __device__ static int Place(int row, int col) {
    return row * kCols + (col ^ (row / 16 * (128 / kGroups)) ^ (row % 2 * 64));
  }

  __device__ static void Write(uint4 codes, uint8_t* to, bool aligned, int64_t room) {
    if (aligned) {
      *reinterpret_cast<uint4*>(to) = codes;
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 16 && i < room; ++i) {
      const uint32_t word = i < 8 ? (i < 4 ? codes.x : codes.y) : (i < 12 ? codes.z : codes.w);
      to[i] = word >> (i % 4 * 8);
    }
  }

  alignas(16) uint8_t bytes_[kTileElements];
};

}  // namespace shard8::fp8::gpu

#endif  // SHARD8_FP8_CUDA_TILE_BYTES_H_
