// A product goes in steps. Each packs a block of `b` that stays in the L2 cache, and passes strips
// of `a` over it, a few rows of which stay in L1. The next strip and block are prefetched between
// the multiply-adds. docs/performance.md says why this is not a library's product.

#include "device/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "device/cpu/prefetcher.h"
#include "device/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/gemm.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr int kTileRows = GemmScratch::kTileRows;
constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;
constexpr int64_t kTileCols = kTileVectors * kLanes;
constexpr int64_t kDepth = GemmScratch::kDepth;
constexpr int64_t kBlockCols = GemmScratch::kBlockCols;
constexpr int64_t kStripRows = GemmScratch::kStripRows;
constexpr int64_t kStripStride = GemmScratch::kStripStride;
constexpr int64_t kKeptRows = GemmScratch::kKeptRows;
static_assert(kGemmColGrain % kTileCols == 0 && kStripRows % kTileRows == 0);
static_assert(kLanes <= GemmScratch::kMaxLanes && kBlockCols <= kDepth);

Block AsStored(const Matrix& matrix, const Block& logical) {
  return matrix.transposed ? Block{logical.col, logical.cols, logical.row, logical.rows} : logical;
}

// Calls `take(index, rows, stride)` for each `kLanes` rows of a block, as FP32 and padded with
// zeros to the given size.
template <typename Take>
HWY_INLINE void ForBands(const Operand& from, const Block& block, int64_t rows, int64_t cols,
                         GemmScratch& scratch, const Take& take) {
  const Matrix& matrix = from.matrix;
  for (int64_t row = 0; row < rows; row += kLanes) {
    const Block band = {block.row + row, std::min(block.rows - row, kLanes), block.col, block.cols};
    const bool whole = band.rows == kLanes && band.cols == cols;
    if (whole && matrix.view.dtype == DType::kF32) {
      take(row, matrix.view.as<float>() + band.row * matrix.cols + band.col, matrix.cols);
      continue;
    }
    if (!whole) std::fill_n(scratch.widened.data(), kLanes * cols, 0.0F);
    if (band.rows > 0) WidenBlock(from, band, scratch.widened.data(), cols);
    take(row, scratch.widened.data(), cols);
  }
}

// Into rows, of which a tile takes an even number.
void PackStrip(const Operand& a, const Block& logical, GemmScratch& scratch) {
  const Block block = AsStored(a.matrix, logical);
  float* const strip = scratch.strip.data();
  if (!a.matrix.transposed) {
    WidenBlock(a, block, strip, kStripStride);
    std::fill_n(strip + block.rows * kStripStride, block.rows % 2 * block.cols, 0.0F);
    return;
  }
  ForBands(a, block, block.rows, RoundUp(block.cols, kLanes), scratch,
           [&](int64_t depth, const float* band, int64_t stride) SHARD8_LAMBDA {
             for (int64_t row = 0; row < block.cols; row += kLanes) {
               TransposeSquare(band + row, stride, strip + row * kStripStride + depth,
                               kStripStride);
             }
           });
}

// Into panels as wide as a tile, one after another.
void PackBlock(const Operand& b, const Block& logical, GemmScratch& scratch) {
  const Block block = AsStored(b.matrix, logical);
  const int64_t cols = RoundUp(logical.cols, kTileCols);
  const auto place = [&](int64_t depth, int64_t col) {
    return scratch.block.data() + (col / kTileCols * kDepth + depth) * kTileCols + col % kTileCols;
  };
  if (b.matrix.transposed) {
    ForBands(b, block, cols, RoundUp(block.cols, kLanes), scratch,
             [&](int64_t col, const float* band, int64_t stride) SHARD8_LAMBDA {
               for (int64_t depth = 0; depth < block.cols; depth += kLanes) {
                 TransposeSquare(band + depth, stride, place(depth, col), kTileCols);
               }
             });
    return;
  }
  ForBands(b, block, block.rows, cols, scratch,
           [&](int64_t depth, const float* band, int64_t stride) SHARD8_LAMBDA {
             for (int64_t i = 0; i < kLanes; ++i) {
               for (int64_t col = 0; col < cols; col += kTileCols) {
                 hwy::CopyBytes<kTileCols * sizeof(float)>(band + i * stride + col,
                                                           place(depth + i, col));
               }
             }
           });
}

// A tile prefetches once in this many of its outer products.
constexpr int64_t kDepthPerTurn = 16;

// Where a tile's sums go.
struct Target {
  float* out = nullptr;
  const float* addend = nullptr;  // Optional.
  int64_t stride = 0;
  float alpha = 1;

  Target At(int64_t row, int64_t col) const {
    const int64_t offset = row * stride + col;
    return {out + offset, addend == nullptr ? nullptr : addend + offset, stride, alpha};
  }

  HWY_INLINE void Put(int64_t row, int64_t col, Floats sums, int64_t lanes) const {
    const int64_t at = row * stride + col;
    const Floats before = addend == nullptr ? hn::Zero(kF) : Load(addend + at, lanes);
    Store(hn::MulAdd(sums, Splat(alpha), before), out + at, lanes);
  }
};

struct Lookahead {
  Prefetcher strip;
  Prefetcher block;
};

template <int kRows>
HWY_NOINLINE void MultiplyTile(const float* a, const float* b, int64_t depth, const Target& to,
                               Lookahead& lookahead) {
  Tile<kRows, kTileVectors> tile;
  const auto add = [&]() SHARD8_LAMBDA {
    tile.Add(a++, kStripStride, b);
    b += kTileCols;
  };
  for (int64_t turn = 0; turn < depth / kDepthPerTurn; ++turn) {
    if (turn < kRows) {
      for (int64_t col = 0; col < kTileCols; col += kLineFloats) {
        PrefetchToL2(to.out + turn * to.stride + col);
      }
    }
    lookahead.strip.Advance();
    lookahead.block.Advance();
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kDepthPerTurn; ++i) add();
  }
  for (int64_t i = 0; i < depth % kDepthPerTurn; ++i) add();
  tile.Emit([target = to](int row, int64_t col, Floats sums)
                SHARD8_LAMBDA { target.Put(row, col, sums, kLanes); });
}

// Multiplies the packed strip by the packed block.
void MultiplyStrip(GemmScratch& scratch, int64_t rows, int64_t cols, int64_t depth,
                   const Target& target, Lookahead& lookahead) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const int64_t height = std::min<int64_t>(kTileRows, rows - row);
    const auto multiply = height <= 2   ? MultiplyTile<2>
                          : height <= 4 ? MultiplyTile<4>
                                        : MultiplyTile<kTileRows>;
    const float* a = scratch.strip.data() + row * kStripStride;
    for (int64_t col = 0; col < cols; col += kTileCols) {
      const float* b = scratch.block.data() + col * kDepth;
      const int64_t width = std::min(kTileCols, cols - col);
      const Target to = target.At(row, col);
      if (height % 2 == 0 && width == kTileCols) {
        multiply(a, b, depth, to, lookahead);
        continue;
      }
      multiply(a, b, depth, {.out = scratch.edge.data(), .stride = kTileCols}, lookahead);
      for (int64_t i = 0; i < height; ++i) {
        ForVectors(width, [&](int64_t at, int64_t n) SHARD8_LAMBDA {
          to.Put(i, at, Load(scratch.edge.data() + i * kTileCols + at, n), n);
        });
      }
    }
  }
}

// A part of the result, and the stretch of the inner dimension that is added to it.
struct Step {
  Block out;
  int64_t done = 0;
  int64_t depth = 0;

  Block StripAt(int64_t row) const {
    return {out.row + row, std::min(kStripRows, out.rows - row), done, depth};
  }
  Block block() const { return {done, depth, out.col, out.cols}; }
};

// Adds the packed operands' product to the step's rows from `row` on.
void AddStrip(const Gemm& gemm, const Step& step, int64_t row, GemmScratch& scratch,
              Lookahead& lookahead) {
  const int64_t k = gemm.a.matrix.logical_cols();
  const int64_t n = gemm.b.matrix.logical_cols();
  const int64_t rows = step.StripAt(row).rows;
  const int64_t cols = step.out.cols;
  const auto row_of = [&](View all, int64_t index) {
    return all.empty() ? View{} : all.Slice((step.out.row + row + index) * n + step.out.col, cols);
  };
  const bool narrow = gemm.out.dtype != DType::kF32;
  Target target = {row_of(gemm.out, 0).as<float>(), row_of(gemm.addend, 0).as<float>(), n,
                   gemm.alpha};
  if (narrow) {
    target = {scratch.sums.data() + (k > kDepth ? row * cols : 0), nullptr, cols, gemm.alpha};
  }
  if (step.done > 0) target.addend = target.out;
  MultiplyStrip(scratch, rows, cols, step.depth, target, lookahead);
  if (!narrow || step.done + step.depth < k) return;
  for (int64_t i = 0; i < rows; ++i) {
    Narrow(target.out + i * cols, row_of(gemm.addend, i), row_of(gemm.out, i));
  }
}

void RunStep(const Gemm& gemm, const Step& step, const Step& next, GemmScratch& scratch) {
  const auto prefetcher = [](const Operand& from, const Block& logical) {
    return Prefetcher(from.matrix, AsStored(from.matrix, logical));
  };
  PackBlock(gemm.b, step.block(), scratch);
  Prefetcher next_block = prefetcher(gemm.b, next.block());
  const int64_t turns_per_tile_row = CeilDiv(step.out.cols, kTileCols) * step.depth / kDepthPerTurn;
  Lookahead lookahead;
  for (int64_t row = 0; row < step.out.rows; row += kStripRows) {
    PackStrip(gemm.a, step.StripAt(row), scratch);
    const int64_t rows_left = step.out.rows - row - kStripRows;
    lookahead.strip =
        prefetcher(gemm.a, rows_left > 0 ? step.StripAt(row + kStripRows) : next.StripAt(0));
    // As late as it can be, since the next block shares the cache with the one in use.
    if (next_block.turns() > 0 && rows_left / kTileRows * turns_per_tile_row < next_block.turns()) {
      lookahead.block = std::exchange(next_block, {});
    }
    AddStrip(gemm, step, row, scratch, lookahead);
  }
}

void RunSteps(const Gemm& gemm, const Block& part, float* memory) {
  const int64_t k = gemm.a.matrix.logical_cols();
  const int64_t rows = gemm.out.dtype != DType::kF32 && k > kDepth ? kKeptRows : part.rows;
  const int64_t cols = RoundUp(CeilDiv(part.cols, CeilDiv(part.cols, kBlockCols)), kTileCols);
  const int64_t depths = CeilDiv(k, kDepth);
  const int64_t across = CeilDiv(part.cols, cols);
  const int64_t steps = CeilDiv(part.rows, rows) * across * depths;
  const auto step_at = [&](int64_t index) -> Step {
    if (index == steps) return {};
    const int64_t row = index / depths / across * rows;
    const int64_t col = index / depths % across * cols;
    const int64_t done = index % depths * kDepth;
    return {{part.row + row, std::min(rows, part.rows - row), part.col + col,
             std::min(cols, part.cols - col)},
            done,
            std::min(kDepth, k - done)};
  };
  for (int64_t index = 0; index < steps; ++index) {
    RunStep(gemm, step_at(index), step_at(index + 1), *reinterpret_cast<GemmScratch*>(memory));
  }
}

}  // namespace
}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::cpu {

HWY_EXPORT(RunSteps);

void RunGemm(const Gemm& gemm, const Block& part, float* scratch) {
  HWY_DYNAMIC_DISPATCH(RunSteps)(gemm, part, scratch);
}

}  // namespace shard8::cpu
#endif
