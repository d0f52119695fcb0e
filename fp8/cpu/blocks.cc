#include "fp8/cpu/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>

#include "device/cpu/convert.h"
#include "device/cpu/targets.h"
#include "device/cpu/workers.h"
#include "fp8/cpu/caster.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/blocks.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "fp8/cpu/amax-inl.h"
#include "fp8/cpu/rounding-inl.h"
#include "fp8/cpu/tally-inl.h"
#include "fp8/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

using cpu::Block;
using cpu::Range;

constexpr int64_t kSquare = 128;
constexpr int64_t kMxBlock = PartScales::kMinBlock;
constexpr int64_t kTileCols = 256;

// Under scales along one dimension, the source is cut into tiles that stay in cache while they are
// measured and cast in both orientations. A tile holds whole blocks, or else parts of whole lines.
struct Tiling {
  explicit Tiling(const Tensor& to)
      : to(to),
        height(to.scale_mode == ScaleMode::kVector128 ? kSquare : kPanel),
        across(CeilDiv(to.cols, kTileCols)) {}

  int64_t count() const { return CeilDiv(to.rows, height) * across; }
  int64_t grain() const { return CeilDiv(cpu::kGrain, height * std::min(kTileCols, to.cols)); }

  // Of a tile's corner in the source. The tile past the last has one too.
  int64_t FirstOf(int64_t index) const {
    return index / across * height * to.cols + index % across * kTileCols;
  }

  Block operator[](int64_t index) const {
    const int64_t row = index / across * height, col = index % across * kTileCols;
    return {row, std::min(height, to.rows - row), col, std::min(kTileCols, to.cols - col)};
  }

  const Tensor& to;
  int64_t height;
  int64_t across;
};

// The rows of a tile, or its columns, with a float for each block of each: its amax, and later its
// scale.
class TileLines {
 public:
  // `part` is the tile in the orientation that `layout` describes.
  TileLines(const ScaleLayout& layout, View stored, const Block& part)
      : layout_(layout),
        stored_(stored),
        part_(part),
        span_(layout.mode == ScaleMode::kRow ? kTileCols : layout.block_cols()),
        blocks_(CeilDiv(part.cols, span_)) {}

  template <typename T>
  HWY_INLINE void MeasureRows(const T* tile, int64_t stride, int64_t ahead) {
    const auto measure = [&](int64_t row, int64_t block, int64_t col, int64_t count) SHARD8_LAMBDA {
      values_[block * kTileCols + row] = FromBits(AmaxOf(tile + row * stride + col, count));
    };
    const Block part = part_;
    const int64_t span = span_;
    for (int64_t row = 0; row < part.rows; ++row) {
      if (ahead != 0) Prefetch<kTileCols>(tile + row * stride + ahead);
      int64_t block = 0, col = 0;
      // So short a block needs its loop unrolled.
      for (; span == kMxBlock && col + span <= part.cols; col += span) {
        measure(row, block++, col, kMxBlock);
      }
      for (; col < part.cols; col += span) {
        measure(row, block++, col, std::min(span, part.cols - col));
      }
    }
  }

  template <typename T>
  HWY_INLINE void MeasureColumns(const T* tile, int64_t stride) {
    using M = Magnitudes<T>;
    for (int64_t block = 0; block < blocks_; ++block) {
      const T* const top = tile + block * span_ * stride;
      const int64_t height = std::min(span_, part_.cols - block * span_);
      ForVectors<M::kCount>(part_.rows, [&](int64_t col, int64_t n) SHARD8_LAMBDA {
        auto largest = hn::Zero(M::kD);
        HWY_UNROLL(4)
        for (int64_t row = 0; row < height; ++row) {
          largest = hn::Max(largest, M::Read(top + row * stride + col, n));
        }
        std::array<T, M::kCount> lanes;
        StoreLanes(largest, M::kD, lanes.data(), M::kCount);
        for (int64_t i = 0; i < M::kCount; i += kLanes) {
          Store(Load(&lanes[i], kLanes), &values_[block * kTileCols + col + i], kLanes);
        }
      });
    }
  }

  // Under `kRow`, a line spans tiles. Its amax is collected in the place of its stored scale.
  HWY_INLINE void RaiseWholeAmaxes() const {
    ForVectors(part_.rows, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      uint32_t* const whole = stored_.as<uint32_t>() + part_.row + i;
      StoreLanes(hn::Max(LoadLanes(kU, whole, n), LoadLanes(kU, &values_[i], n)), kU, whole, n);
    });
  }

  // Turns the amaxes into scales, and stores those unless a line spans tiles.
  void SettleScales(const CastArgs& args, TensorState& seen) {
    const bool whole_lines = layout_.mode == ScaleMode::kRow;
    if (whole_lines) std::copy_n(stored_.as<float>() + part_.row, part_.rows, values_.data());
    const ScaleRule rule = args.scale.rule;
    Tally tally;
    for (int64_t block = 0; block < blocks_; ++block) {
      float* const values = &values_[block * kTileCols];
      ForVectors(part_.rows, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
        std::array<uint32_t, kLanes> amaxes;
        hn::StoreU(LoadLanes(kU, values + i, n), kU, amaxes.data());
        Store(ScalesFor(rule, Load(values + i, n)), values + i, kLanes);
        for (int64_t lane = 0; args.count && lane < n; ++lane) {
          if (CountsForRange(args, amaxes[lane])) tally.NoteScale(values[i + lane]);
        }
      });
    }
    if (args.count) tally.AddTo(seen);
    if (!whole_lines) WriteScales();
  }

  int64_t span() const { return span_; }
  PartScales AsRows() const {
    return {values_.data(), 1, kTileCols, std::countr_zero(static_cast<uint64_t>(span_))};
  }
  PartScales AsColumns(int64_t row) const { return {&values_[row / span_ * kTileCols], 0, 1, 0}; }

 private:
  // `WriteScale` of each.
  void WriteScales() const {
    for (int64_t block = 0; block < blocks_; ++block) {
      const int64_t col = part_.col + block * span_;
      ForVectors(part_.rows, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
        const Floats scales = Load(&values_[block * kTileCols + i], kLanes);
        const int64_t place = layout_.Index(part_.row + i, col);
        if (layout_.mode != ScaleMode::kVector32) {
          return Store(hn::Div(Splat(1), scales), stored_.as<float>() + place, n);
        }
        std::array<uint32_t, kLanes> codes;  // The code of NaN wraps around to 255.
        hn::StoreU(hn::Sub(SplatBits(254), hn::ShiftRight<23>(hn::BitCast(kU, scales))), kU,
                   codes.data());
        // The scales of 32 lines lie evenly apart.
        constexpr int64_t kStep = ScaleLayout{ScaleMode::kVector32}.Index(1, 0);
        uint8_t* const to = stored_.as<uint8_t>() + place;
        HWY_UNROLL(16)
        for (int64_t line = 0; line < n; ++line) to[line * kStep] = codes[line];
      });
    }
  }

  const ScaleLayout layout_;
  const View stored_;
  const Block part_;
  const int64_t span_;  // Elements in a block.
  const int64_t blocks_;
  std::array<float, kTileCols / kMxBlock * kTileCols> values_;  // By block, and then by line.
};

class TileCaster {
 public:
  TileCaster(const CastArgs& args, const Tiling& tiling, int64_t index)
      : args_(args),
        to_(args.to),
        tile_(tiling[index]),
        first_(tiling.FirstOf(index)),
        ahead_(tiling.FirstOf(index + 1) - first_),
        rows_(to_.layout(), to_.block_scales, tile_),
        columns_(to_.transposed_layout(), to_.transposed_block_scales,
                 {tile_.col, tile_.cols, tile_.row, tile_.rows}) {}

  void RaiseWholeAmaxes(std::mutex& mutex) {
    Measure(/*prefetch=*/true);
    const std::lock_guard lock(mutex);
    if (has_rows()) rows_.RaiseWholeAmaxes();
    if (transposes()) columns_.RaiseWholeAmaxes();
  }

  void Cast(TensorState& seen) {
    if (to_.scale_mode != ScaleMode::kRow) Measure(/*prefetch=*/false);
    if (has_rows()) CastRows(seen);
    if (transposes()) CastColumns(seen);
  }

 private:
  bool has_rows() const { return !to_.bytes.empty(); }
  bool transposes() const { return !to_.transposed.empty(); }

  void CastRows(TensorState& seen) {
    rows_.SettleScales(args_, seen);
    CastOnCpu(args_,
              {.first = first_,
               .rows = tile_.rows,
               .cols = tile_.cols,
               .scales = rows_.AsRows(),
               .to = to_.bytes.as<uint8_t>() + first_,
               .to_stride = to_.cols,
               .ahead = ahead_},
              seen);
  }

  void CastColumns(TensorState& seen) {
    columns_.SettleScales(args_, seen);
    alignas(64) std::array<uint8_t, kPanel * kTileCols> bytes;
    const int64_t height = std::min(kPanel, columns_.span());
    for (int64_t top = 0; top < tile_.rows; top += kPanel) {
      const int64_t bottom = std::min(tile_.rows, top + kPanel);
      for (int64_t row = top; row < bottom; row += height) {
        CastOnCpu(args_,
                  {.first = first_ + row * to_.cols,
                   .rows = std::min(height, bottom - row),
                   .cols = tile_.cols,
                   .scales = columns_.AsColumns(row),
                   .to = &bytes[(row - top) * kTileCols],
                   .to_stride = kTileCols},
                  seen);
      }
      TransposePanel(bytes.data(), kTileCols, bottom - top, tile_.cols,
                     to_.transposed.as<uint8_t>() + tile_.col * to_.padded_rows() + tile_.row + top,
                     to_.padded_rows());
    }
  }

  // The cast of the rows prefetches the next tile. Where none follows their measuring, `prefetch`
  // does so here. Columns alone gain under 1% of a step from prefetching.
  HWY_NOINLINE void Measure(bool prefetch) {
    WithActivationType(args_.source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      const T* const tile = args_.source.as<T>() + first_;
      if (has_rows()) rows_.MeasureRows(tile, to_.cols, prefetch ? ahead_ : 0);
      if (transposes()) columns_.MeasureColumns(tile, to_.cols);
    });
  }

  const CastArgs& args_;
  const Tensor& to_;
  const Block tile_;
  const int64_t first_;  // In the source.
  const int64_t ahead_;  // From there to the next tile.
  TileLines rows_, columns_;
};

void CastAllVectors(Stream& stream, const CastArgs& args) {
  const Tensor& to = args.to;
  const Tiling tiling(to);
  const auto cast_tiles = [&] {
    CastInParallel(stream, args, tiling.count(), tiling.grain(),
                   [&](Range range, TensorState& seen) HWY_ATTR {
                     for (int64_t i = range.begin; i < range.end; ++i) {
                       TileCaster(args, tiling, i).Cast(seen);
                     }
                   });
  };
  if (to.scale_mode != ScaleMode::kRow) return cast_tiles();

  const std::array wholes = {to.block_scales.First(to.bytes.empty() ? 0 : to.rows),
                             to.transposed_block_scales.First(to.transposed.empty() ? 0 : to.cols)};
  for (const View amaxes : wholes) std::fill_n(amaxes.as<float>(), amaxes.count, 0);
  std::mutex mutex;
  cpu::Workers::Of(stream).For(tiling.count(), tiling.grain(), [&](Range range) HWY_ATTR {
    for (int64_t i = range.begin; i < range.end; ++i) {
      TileCaster(args, tiling, i).RaiseWholeAmaxes(mutex);
    }
  });
  cast_tiles();
  for (const View amaxes : wholes) {
    ForVectors(amaxes.count, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      float* const place = amaxes.as<float>() + i;
      Store(hn::Div(Splat(1), ScalesFor(args.scale.rule, Load(place, n))), place, n);
    });
  }
}

// Calls `body(place, begin, count)` for each part of the elements [begin, end) that is in one row
// of one square, whose scale has that place.
template <typename Body>
HWY_INLINE void ForSquareRows(const ScaleLayout& layout, int64_t begin, int64_t end,
                              const Body& body) {
  int64_t row = begin / layout.cols;
  int64_t col = begin % layout.cols;
  while (begin < end) {
    const int64_t count = std::min({kSquare - col % kSquare, layout.cols - col, end - begin});
    body(layout.Index(row, col), begin, count);
    begin += count;
    col += count;
    if (col == layout.cols) {
      col = 0;
      ++row;
    }
  }
}

void FindSquareAmaxes(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                      uint32_t* amaxes) {
  if (source.empty()) return;
  // Threads take whole bands of squares, so no two raise one amax.
  const int64_t band = kSquare * layout.cols;
  const int64_t start = first / band * band;
  const int64_t end = first + source.count;
  cpu::Workers::Of(stream).For(end - start, band, [&](Range range) HWY_ATTR {
    WithActivationType(source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      ForSquareRows(layout, std::max(first, start + range.begin), start + range.end,
                    [&](int64_t place, int64_t begin, int64_t count) SHARD8_LAMBDA {
                      amaxes[place] =
                          Larger(amaxes[place], AmaxOf(source.as<T>() + (begin - first), count));
                    });
    });
  });
}

void CastAllSquares(Stream& stream, const CastArgs& args, int64_t first) {
  const Tensor& to = args.to;
  const ScaleLayout layout = to.layout();
  const uint32_t* amaxes = args.scale.amax;
  for (int64_t row = 0; row < to.rows; row += kSquare) {
    for (int64_t col = 0; col < to.cols; col += kSquare) {
      WriteSquareScales(to, row, col, args.scale.rule.For(amaxes[layout.Index(row, col)]));
    }
  }
  if (args.source.empty()) return;
  CastInParallel(stream, args, args.source.count, cpu::kGrain,
                 [&](Range range, TensorState& seen) HWY_ATTR {
                   Tally tally;
                   ForSquareRows(layout, first + range.begin, first + range.end,
                                 [&](int64_t place, int64_t begin, int64_t count) SHARD8_LAMBDA {
                                   const float scale = args.scale.rule.For(amaxes[place]);
                                   if (CountsForRange(args, amaxes[place])) tally.NoteScale(scale);
                                   CastOnCpu(args,
                                             {.first = begin - first,
                                              .cols = count,
                                              .scales = {&scale},
                                              .to = to.bytes.as<uint8_t>() + (begin - first)},
                                             seen);
                                 });
                   tally.AddTo(seen);
                 });
}

}  // namespace
}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fp8 {

HWY_EXPORT(CastAllVectors);
HWY_EXPORT(FindSquareAmaxes);
HWY_EXPORT(CastAllSquares);

void CastVectorsOnCpu(Stream& stream, const CastArgs& args) {
  HWY_DYNAMIC_DISPATCH(CastAllVectors)(stream, args);
}

void SquareAmaxesOnCpu(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                       uint32_t* amaxes) {
  HWY_DYNAMIC_DISPATCH(FindSquareAmaxes)(stream, source, first, layout, amaxes);
}

void CastSquaresOnCpu(Stream& stream, const CastArgs& args, int64_t first) {
  HWY_DYNAMIC_DISPATCH(CastAllSquares)(stream, args, first);
}

}  // namespace shard8::fp8
#endif
