// Copies a product's operands into the order in which its tiles read them. Highway includes this
// file once for each instruction set.

#if defined(SHARD8_DEVICE_CPU_PACK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_DEVICE_CPU_PACK_INL_H_
#undef SHARD8_DEVICE_CPU_PACK_INL_H_
#else
#define SHARD8_DEVICE_CPU_PACK_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "device/cpu/gemm_steps.h"
#include "device/cpu/pairs.h"
#include "device/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {

inline constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;
inline constexpr int64_t kTileCols = kTileVectors * kLanes;
inline constexpr int64_t kStripStride = GemmScratch::kStripStride;
static_assert(kGemmColGrain % kTileCols == 0 && kLanes <= GemmScratch::kMaxLanes);

inline Block AsStored(const Matrix& matrix, const Block& logical) {
  return matrix.transposed ? Block{logical.col, logical.cols, logical.row, logical.rows} : logical;
}

// A block of an operand, as it is stored, but seen as words. Zeros lie beyond it.
class WordBlock {
 public:
  WordBlock(const Operand& from, const Block& logical, const GemmSteps& steps, bool sums_along_rows)
      : from_(from),
        block_(AsStored(from.matrix, logical)),
        down_(sums_along_rows ? 1 : steps.terms_per_word),
        across_(sums_along_rows ? steps.terms_per_word : 1) {}

  void CopyTo(const Block& words, float* to, int64_t stride) const {
    const Block part = ElementsOf(words);
    if (across_ == 2) {
      PairColumns(from_, part, to, stride);
    } else if (down_ == 2) {
      PairRows(from_.matrix, part, to, stride);
    } else {
      WidenBlock(from_, part, to, stride);
    }
    const int64_t rows = CeilDiv(part.rows, down_);
    const int64_t cols = CeilDiv(part.cols, across_);
    for (int64_t row = cols == words.cols ? rows : 0; row < words.rows; ++row) {
      std::fill(to + row * stride + (row < rows ? cols : 0), to + row * stride + words.cols, 0.0F);
    }
  }

  // Transposes `kLanes` rows of `cols` words, a square at a time, to `place(col)`.
  template <typename Place>
  HWY_INLINE void TransposeBand(int64_t row, int64_t cols, GemmScratch& scratch, int64_t to_stride,
                                const Place& place) const {
    const Block words = {row, kLanes, 0, cols};
    const Block part = ElementsOf(words);
    const Matrix& matrix = from_.matrix;
    const float* band = scratch.band.data();
    int64_t stride = cols;
    if (matrix.view.dtype == DType::kF32 && part.rows == kLanes && part.cols == cols) {
      band = matrix.view.as<float>() + part.row * matrix.cols + part.col;
      stride = matrix.cols;
    } else {
      CopyTo(words, scratch.band.data(), cols);
    }
    for (int64_t col = 0; col < cols; col += kLanes) {
      TransposeSquare(band + col, stride, place(col), to_stride);
    }
  }

 private:
  Block ElementsOf(const Block& words) const {
    const int64_t row = std::min(words.row * down_, block_.rows);
    const int64_t col = words.col * across_;
    return {block_.row + row, std::min(block_.rows - row, words.rows * down_), block_.col + col,
            std::min(block_.cols - col, words.cols * across_)};
  }

  const Operand& from_;
  const Block block_;
  const int64_t down_, across_;  // Elements in a word.
};

// The words of a step of this depth that will be read. AMX always reads a whole step's.
inline int64_t PackedWords(const Gemm& gemm, const GemmSteps& steps, int64_t depth) {
  if (gemm.unit.tiles != nullptr) return steps.words();
  return RoundUp(CeilDiv(depth, steps.terms_per_word), kLanes);
}

// Packs a strip of `a` into rows. A tile takes an even number of them.
inline void PackStrip(const Gemm& gemm, const GemmSteps& steps, const Block& logical,
                      GemmScratch& scratch) {
  const bool transposed = gemm.a.matrix.transposed;
  const WordBlock block(gemm.a, logical, steps, /*sums_along_rows=*/!transposed);
  const int64_t words = PackedWords(gemm, steps, logical.cols);
  float* const strip = scratch.strip.data();
  if (steps.scales_sums) {
    PackScales(gemm.a, logical, scratch.strip_scales.data(), steps.strip_rows);
  }
  if (!transposed) {
    block.CopyTo({0, RoundUp(logical.rows, 2), 0, words}, strip, kStripStride);
    return;
  }
  for (int64_t word = 0; word < words; word += kLanes) {
    block.TransposeBand(word, RoundUp(logical.rows, kLanes), scratch, kStripStride,
                        [=](int64_t row) { return strip + row * kStripStride + word; });
  }
}

// Packs a block of `b` into panels as wide as a tile, one after another.
inline void PackBlock(const Gemm& gemm, const GemmSteps& steps, const Block& logical,
                      GemmScratch& scratch) {
  const bool transposed = gemm.b.matrix.transposed;
  const WordBlock block(gemm.b, logical, steps, /*sums_along_rows=*/transposed);
  const int64_t words = PackedWords(gemm, steps, logical.rows);
  const int64_t cols = RoundUp(logical.cols, kTileCols);
  const auto place = [&, height = steps.words()](int64_t word, int64_t col) {
    return scratch.block.data() + (col / kTileCols * height + word) * kTileCols + col % kTileCols;
  };
  if (steps.scales_sums) {
    PackScales(gemm.b, AsStored(gemm.b.matrix, logical), scratch.block_scales.data(), steps.cols);
  }
  if (transposed) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      block.TransposeBand(col, words, scratch, kTileCols,
                          [&](int64_t word) { return place(word, col); });
    }
    return;
  }
  for (int64_t word = 0; word < words; word += kLanes) {
    for (int64_t col = 0; col < cols; col += kTileCols) {
      block.CopyTo({word, kLanes, col, kTileCols}, place(word, col), kTileCols);
    }
  }
}

}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_DEVICE_CPU_PACK_INL_H_
