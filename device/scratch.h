// What the library's kernels take from their stream. The kernels and the planner both read these
// sizes, so they need no back end to be linked.

#ifndef SHARD8_DEVICE_SCRATCH_H_
#define SHARD8_DEVICE_SCRATCH_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/view.h"

namespace shard8 {

// One CPU thread's temporaries for a product, with room for the widest vectors. Packed operands are
// words, which hold one FP32 term or two BF16 terms.
struct GemmScratch {
  static constexpr int64_t kMaxLanes = 16;
  static constexpr int64_t kDepth = 256;  // In words.
  static constexpr int64_t kBlockCols = 256;
  static constexpr int64_t kTileRows = 6;
  static constexpr int64_t kStripRows = 48;
  static constexpr int64_t kAmxStripRows = 128;
  // The extra cache line keeps the rows out of each other's cache sets.
  static constexpr int64_t kStripStride = kDepth + 16;
  // A narrow result is rounded once, so this many rows of its sums wait in FP32 between steps.
  static constexpr int64_t kKeptRows = 11 * kStripRows;
  // A scale covers at least 16 words. A block with more columns is shallower in proportion, and
  // AMX's taller strip has one scale for each row.
  static constexpr int64_t kScalesInDepth = kDepth / 16;
  static_assert(kAmxStripRows <= kScalesInDepth * kStripRows);

  static constexpr int64_t FloatsFor(DType out) {
    return (out == DType::kF32 ? offsetof(GemmScratch, sums) : sizeof(GemmScratch)) / sizeof(float);
  }

  std::array<float, kDepth * kBlockCols> block;
  std::array<float, kAmxStripRows * kStripStride> strip;
  std::array<float, kMaxLanes * kDepth> band;  // Rows that are about to be transposed.
  std::array<float, kScalesInDepth * kBlockCols> block_scales;
  std::array<float, kScalesInDepth * kStripRows> strip_scales;
  std::array<float, kAmxStripRows * kBlockCols> unscaled;  // AMX's sums, or a tile's at an edge.
  std::array<float, kKeptRows * kBlockCols> sums;          // Only for a narrow result.
};

// Each GPU stream allocates this for its first product. It is what Hopper's fastest kernels need.
inline constexpr int64_t kCublasWorkspaceBytes = 32 << 20;

// A GPU kernel that loops over its input has at most this many blocks, and one sum for each.
inline constexpr int64_t kMaxGridBlocks = 4096;

// On a GPU, an emulated [m, k] x [k, n] product decodes both operands to BF16, after a
// place for the factors of its sums and its addend.
constexpr int64_t DecodedBytes(int64_t m, int64_t n, int64_t k) {
  return kAlignment + (RoundUp(m * k, kAlignment) + n * k) * SizeOf(DType::kBF16);
}

// A GPU with `ScaleMode::kVector32` is given only whole blocks. Other products are emulated.
constexpr bool HasWholeMxBlocks(int64_t k) { return k % 32 == 0; }

// On a GPU, a product with blocks of 128 copies `a` and its result if it has to pad their rows.
constexpr int64_t PaddedBytes(int64_t padded_m, int64_t n, int64_t k, DType out) {
  return padded_m * (k + n * SizeOf(out));
}

// On a GPU, a cast by rows keeps an amax for each row and each column.
constexpr int64_t RowAmaxBytes(int64_t rows, int64_t cols) { return 4 * (rows + cols); }

}  // namespace shard8

#endif  // SHARD8_DEVICE_SCRATCH_H_
