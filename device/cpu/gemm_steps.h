// How one thread cuts its part of a product into steps that fit `GemmScratch`.

#ifndef SHARD8_DEVICE_CPU_GEMM_STEPS_H_
#define SHARD8_DEVICE_CPU_GEMM_STEPS_H_

#include <algorithm>
#include <cstdint>

#include "device/cpu/gemm.h"

namespace shard8::cpu {

// A part of the result, and the stretch of the inner dimension that is added to it.
struct GemmStep {
  Block out;
  int64_t done = 0;
  int64_t depth = 0;

  Block block() const { return {done, depth, out.col, out.cols}; }
};

// The cuts of the inner dimension depend only on the whole product, and so do the sizes that AMX is
// given. That keeps the part, and with it the number of threads, from changing a bit.
struct GemmSteps {
  GemmSteps(const Gemm& gemm, const Block& part, int64_t tile_cols)
      : part(part),
        k(gemm.a.matrix.logical_cols()),
        terms_per_word(gemm.pairs() ? 2 : 1),
        scales_sums(gemm.pairs() && gemm.a.scales.data != nullptr && !gemm.a.scales_exactly()),
        strip_rows(StripRows(gemm)) {
    const bool amx = gemm.unit.tiles != nullptr;
    const int64_t grain = PairProduct::kWordMultiple * terms_per_word;
    const ScaleMode mode = gemm.a.scales.mode;
    if (scales_sums && mode != ScaleMode::kRow) {
      run = ScaleLayout{mode}.block_cols();
      depth = amx ? run : Evenly(k, 2 * GemmScratch::kDepth, run);
    } else {
      run = depth = gemm.pairs() ? Evenly(k, 2 * GemmScratch::kDepth, grain)
                                 : std::min(RoundUp(k, grain), GemmScratch::kDepth);
    }
    if (amx) {
      cols = Evenly(gemm.b.matrix.logical_cols(), GemmScratch::kBlockCols, tile_cols);
    } else {
      // A shallow block has room for more columns, and so `a` is packed less often.
      const int64_t widening = k > depth ? 1 : std::min<int64_t>(GemmScratch::kDepth / words(), 4);
      cols = Evenly(part.cols, widening * GemmScratch::kBlockCols, tile_cols);
    }
    if (gemm.out.dtype != DType::kF32 && k > depth) {
      rows = GemmScratch::kKeptRows / strip_rows * strip_rows;
    }
  }

  int64_t count() const {
    return CeilDiv(part.rows, rows) * CeilDiv(part.cols, cols) * CeilDiv(k, depth);
  }

  // The step past the last is empty.
  GemmStep operator[](int64_t index) const {
    if (index == count()) return {};
    const int64_t depths = CeilDiv(k, depth);
    const int64_t across = CeilDiv(part.cols, cols);
    const int64_t row = index / depths / across * rows;
    const int64_t col = index / depths % across * cols;
    const int64_t done = index % depths * depth;
    return {{part.row + row, std::min(rows, part.rows - row), part.col + col,
             std::min(cols, part.cols - col)},
            done,
            std::min(depth, k - done)};
  }

  // The part of `a` that meets a step's block, from this one of the step's rows on.
  Block Strip(const GemmStep& step, int64_t row) const {
    return {step.out.row + row, std::min(strip_rows, step.out.rows - row), step.done, step.depth};
  }

  // The depth of packed operands.
  int64_t words() const { return depth / terms_per_word; }

  static int64_t StripRows(const Gemm& gemm) {
    if (gemm.unit.tiles == nullptr) return GemmScratch::kStripRows;
    return Evenly(gemm.a.matrix.logical_rows(), GemmScratch::kAmxStripRows,
                  PairProduct::kRowMultiple);
  }

  // The size of the fewest equal pieces, of at most `most`, that are multiples of `grain`.
  static int64_t Evenly(int64_t total, int64_t most, int64_t grain) {
    return RoundUp(CeilDiv(total, CeilDiv(total, most)), grain);
  }

  Block part;
  int64_t k;
  int64_t terms_per_word;
  bool scales_sums;
  // The sizes of a whole step.
  int64_t rows = part.rows;
  int64_t cols = 0;
  int64_t depth = 0;
  int64_t strip_rows;
  int64_t run = 0;  // Terms of a step that are summed before they are scaled.
};

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_GEMM_STEPS_H_
