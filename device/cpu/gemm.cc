// A product goes in steps. Each packs a block of `b` that stays in the L2 cache, and passes strips
// of `a` over it, a few rows of which stay in L1. The next strip and block are prefetched between
// the multiply-adds. docs/cpu.md says why this is not a library's product.

#include "device/cpu/gemm.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "device/cpu/prefetcher.h"
#include "device/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/gemm.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = GemmScratch::kTileRows;
static_assert(GemmScratch::kStripRows % kTileRows == 0);

// A tile prefetches once in this many of its outer products.
constexpr int64_t kWordsPerTurn = 16;

// Where a tile's sums go, in FP32.
struct Target {
  float* out = nullptr;
  const float* addend = nullptr;  // Optional.
  int64_t stride = 0;
  float alpha = 1;
  // Optional. They take the place of `alpha`.
  const float* row_scales = nullptr;
  const float* col_scales = nullptr;

  HWY_INLINE Target From(int64_t col) const {
    return {out + col,  addend == nullptr ? nullptr : addend + col,        stride, alpha,
            row_scales, row_scales == nullptr ? nullptr : col_scales + col};
  }

  HWY_INLINE void Put(int64_t row, int64_t col, Floats sums, int64_t lanes) const {
    const int64_t first = row * stride;
    const Floats before = addend == nullptr ? hn::Zero(kF) : Load(&addend[first] + col, lanes);
    const Floats scale = row_scales == nullptr
                             ? Splat(alpha)
                             : hn::Mul(Splat(row_scales[row]), Load(col_scales + col, lanes));
    Store(hn::MulAdd(sums, scale, before), &out[first] + col, lanes);
  }
};

struct Lookahead {
  Prefetcher tile;  // Of the result.
  Prefetcher strip;
  Prefetcher block;
};

template <int kRows, bool kPairs>
HWY_NOINLINE void MultiplyTile(const float* a, const float* b, int64_t words, const Target& to,
                               Lookahead& lookahead) {
  Tile<kRows, kTileVectors, kPairs> tile;
  const auto add = [&]() SHARD8_LAMBDA {
    tile.Add(a++, kStripStride, b);
    b += kTileCols;
  };
  for (int64_t turn = 0; turn < words / kWordsPerTurn; ++turn) {
    lookahead.tile.Advance();
    lookahead.tile.Advance();
    lookahead.strip.Advance();
    lookahead.block.Advance();
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kWordsPerTurn; ++i) add();
  }
  for (int64_t i = 0; i < words % kWordsPerTurn; ++i) add();
  tile.Emit([target = to](int row, int64_t col, Floats sums)
                SHARD8_LAMBDA { target.Put(row, col, sums, kLanes); });
}

template <bool kPairs>
auto TileFunction(int64_t rows) {
  if (rows <= 2) return MultiplyTile<2, kPairs>;
  return rows <= 4 ? MultiplyTile<4, kPairs> : MultiplyTile<kTileRows, kPairs>;
}

// Rounds a row of sums, with an optional addend, to a narrow type.
template <typename T>
HWY_INLINE void NarrowRow(const float* sums, const T* addend, T* out, int64_t count) {
  const auto total = [=](int64_t i, int64_t n) SHARD8_LAMBDA {
    return addend == nullptr ? Load(sums + i, n) : hn::Add(Load(sums + i, n), Load(addend + i, n));
  };
  int64_t done = 0;
  if constexpr (std::is_same_v<T, Bf16>) {
    for (; done + 2 * kLanes <= count; done += 2 * kLanes) {
      StoreTwo(total(done, kLanes), total(done + kLanes, kLanes), out + done);
    }
  }
  ForVectors(count - done, [=](int64_t i, int64_t n)
                               SHARD8_LAMBDA { Store(total(done + i, n), out + done + i, n); });
}

// Adds the product of the packed strip and block to the step's rows from `first_row` on. It works
// in bands, which are as high as a tile and as wide as the step.
class StripProduct {
 public:
  StripProduct(const Gemm& gemm, const GemmSteps& steps, const GemmStep& step, int64_t first_row,
               GemmScratch& scratch)
      : gemm_(gemm),
        steps_(steps),
        step_(step),
        first_row_(first_row),
        rows_(steps.Strip(step, first_row).rows),
        n_(gemm.b.matrix.logical_cols()),
        words_(CeilDiv(step.depth, steps.terms_per_word)),
        run_(steps.run / steps.terms_per_word),
        scratch_(scratch) {}

  void RunInRegisters(Lookahead& lookahead) const {
    ForBands([&](int64_t row, int64_t rows, const Target& to)
                 SHARD8_LAMBDA { MultiplyBand(row, rows, to, lookahead); });
  }

  absl::Status RunOnAmx() const {
    float* const unscaled = scratch_.unscaled.data();
    ABSL_RETURN_IF_ERROR(
        gemm_.unit.tiles({steps_.strip_rows, steps_.cols, steps_.words(), kTileCols,
                          scratch_.strip.data(), scratch_.block.data(), unscaled}));
    ForBands([&](int64_t row, int64_t rows, const Target& to) SHARD8_LAMBDA {
      PutSums(unscaled + row * steps_.cols, steps_.cols, rows, step_.out.cols, to);
    });
    return absl::OkStatus();
  }

 private:
  template <typename Body>
  HWY_INLINE void ForBands(const Body& body) const {
    for (int64_t row = 0; row < rows_; row += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, rows_ - row);
      const Target to = TargetOf(row);
      body(row, rows, to);
      if (narrows()) Narrow(row, rows, to);
    }
  }

  HWY_INLINE void MultiplyBand(int64_t row, int64_t rows, const Target band,
                               Lookahead& lookahead) const {
    const auto multiply = gemm_.pairs() ? TileFunction<true>(rows) : TileFunction<false>(rows);
    const int64_t panel = steps_.words();
    const int64_t width = step_.out.cols;
    const float* const a = scratch_.strip.data() + row * kStripStride;
    const View result =
        narrows() ? gemm_.out.Slice(OffsetOf(row), width) : View{band.out, DType::kF32, width};
    Prefetcher tile(result, narrows() ? n_ : band.stride, {.rows = rows, .cols = kTileCols});
    for (int64_t col = 0; col < width; col += kTileCols) {
      const float* const b = scratch_.block.data() + col * panel;
      lookahead.tile = std::exchange(tile, tile.ToTheRight());
      ForRuns(band.From(col), [&](int64_t done, int64_t count, const Target& to) SHARD8_LAMBDA {
        if (rows % 2 == 0 && col + kTileCols <= width) {
          return multiply(a + done, b + done * kTileCols, count, to, lookahead);
        }
        float* const sums = scratch_.unscaled.data();
        multiply(a + done, b + done * kTileCols, count, {.out = sums, .stride = kTileCols},
                 lookahead);
        PutSums(sums, kTileCols, rows, std::min(kTileCols, width - col), to);
      });
    }
  }

  // Calls `body(done, count, to)` for each run of the step's words that has its own scales.
  template <typename Body>
  HWY_INLINE void ForRuns(Target to, const Body& body) const {
    for (int64_t done = 0;;) {
      const int64_t count = std::min(run_, words_ - done);
      body(done, count, to);
      done += count;
      if (done == words_) return;
      to.addend = to.out;
      to.row_scales += steps_.strip_rows;
      to.col_scales += steps_.cols;
    }
  }

  bool narrows() const {
    return gemm_.out.dtype != DType::kF32 && step_.done + step_.depth == steps_.k;
  }

  // Of a band in `out` and `addend`.
  int64_t OffsetOf(int64_t row) const {
    return (step_.out.row + first_row_ + row) * n_ + step_.out.col;
  }

  HWY_INLINE Target TargetOf(int64_t row) const {
    Target to = {.alpha = gemm_.alpha};
    if (gemm_.out.dtype == DType::kF32) {
      to.out = gemm_.out.as<float>() + OffsetOf(row);
      to.addend = gemm_.addend.empty() ? nullptr : gemm_.addend.as<float>() + OffsetOf(row);
      to.stride = n_;
    } else {
      const bool kept = steps_.k > steps_.depth;
      to.out = scratch_.sums.data() + (kept ? (first_row_ + row) * steps_.cols : 0);
      to.stride = steps_.cols;
    }
    if (step_.done > 0) to.addend = to.out;
    if (steps_.scales_sums) {
      to.row_scales = scratch_.strip_scales.data() + row;
      to.col_scales = scratch_.block_scales.data();
    }
    return to;
  }

  static HWY_NOINLINE void PutSums(const float* sums, int64_t stride, int64_t rows, int64_t cols,
                                   Target to) {
    for (int64_t row = 0; row < rows; ++row, sums += stride) {
      ForVectors(cols,
                 [=](int64_t i, int64_t n) SHARD8_LAMBDA { to.Put(row, i, Load(sums + i, n), n); });
    }
  }

  HWY_NOINLINE void Narrow(int64_t row, int64_t rows, const Target& from) const {
    const auto narrow = [&]<typename T>(T) SHARD8_LAMBDA {
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t at = OffsetOf(row + i);
        NarrowRow(from.out + i * from.stride,
                  gemm_.addend.empty() ? nullptr : gemm_.addend.as<T>() + at,
                  gemm_.out.as<T>() + at, step_.out.cols);
      }
    };
    gemm_.out.dtype == DType::kBF16 ? narrow(Bf16{}) : narrow(F16{});
  }

  const Gemm& gemm_;
  const GemmSteps& steps_;
  const GemmStep& step_;
  const int64_t first_row_;
  const int64_t rows_;
  const int64_t n_;
  const int64_t words_, run_;  // In words: the step's depth, and that of a run.
  GemmScratch& scratch_;
};

absl::Status RunStep(const Gemm& gemm, const GemmSteps& steps, const GemmStep& step,
                     const GemmStep& next, GemmScratch& scratch) {
  const auto prefetcher = [](const Operand& from, const Block& logical) {
    return Prefetcher(from.matrix.view, from.matrix.cols, AsStored(from.matrix, logical));
  };
  PackBlock(gemm, steps, step.block(), scratch);
  Prefetcher next_block = prefetcher(gemm.b, next.block());
  const int64_t turns_per_tile_row =
      CeilDiv(step.out.cols, kTileCols) * step.depth / steps.terms_per_word / kWordsPerTurn;
  Lookahead lookahead;
  for (int64_t row = 0; row < step.out.rows; row += steps.strip_rows) {
    PackStrip(gemm, steps, steps.Strip(step, row), scratch);
    const StripProduct product(gemm, steps, step, row, scratch);
    if (gemm.unit.tiles != nullptr) {
      ABSL_RETURN_IF_ERROR(product.RunOnAmx());
      continue;
    }
    const int64_t rows_left = step.out.rows - row - steps.strip_rows;
    lookahead.strip = prefetcher(
        gemm.a, rows_left > 0 ? steps.Strip(step, row + steps.strip_rows) : steps.Strip(next, 0));
    // As late as it can be, since the next block shares the cache with the one in use.
    if (next_block.turns() > 0 && rows_left / kTileRows * turns_per_tile_row < next_block.turns()) {
      lookahead.block = std::exchange(next_block, {});
    }
    product.RunInRegisters(lookahead);
  }
  return absl::OkStatus();
}

absl::Status RunSteps(const Gemm& gemm, const Block& part, float* memory) {
  const GemmSteps steps(gemm, part, kTileCols);
  for (int64_t index = 0; index < steps.count(); ++index) {
    ABSL_RETURN_IF_ERROR(RunStep(gemm, steps, steps[index], steps[index + 1],
                                 *reinterpret_cast<GemmScratch*>(memory)));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::cpu {

HWY_EXPORT(RunSteps);

int64_t GemmRowGrain(const Gemm& gemm) { return GemmSteps::StripRows(gemm); }

absl::Status RunGemm(const Gemm& gemm, const Block& part, float* scratch) {
  return HWY_DYNAMIC_DISPATCH(RunSteps)(gemm, part, scratch);
}

}  // namespace shard8::cpu
#endif
