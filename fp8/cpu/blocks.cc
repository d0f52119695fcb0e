#include "fp8/cpu/blocks.h"

#include <algorithm>
#include <array>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/blocks.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "fp8/cpu/caster-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

using cpu::Range;

constexpr int64_t kSquare = 128;
// Columns whose scales are found together, and then stay in cache.
constexpr int64_t kStrip = 128;

template <typename AnyCaster>
void CastRow(AnyCaster& caster, const Tensor& to, int64_t row) {
  const ScaleLayout layout = to.layout();
  const int64_t width = layout.block_cols();
  for (int64_t col = 0; col < layout.cols; col += width) {
    const int64_t first = row * layout.cols + col;
    const int64_t count = std::min(width, layout.cols - col);
    const float scale = caster.ScaleOfBlock(AmaxOf(caster.source() + first, count));
    WriteScale(layout, to.block_scales.data, row, col, scale);
    caster.Cast(first, count, to.bytes.as<uint8_t>() + first, scale);
  }
}

// Casts one block of each column of a strip into the transpose.
template <typename AnyCaster>
void CastStrip(AnyCaster& caster, const Tensor& to, int64_t top, int64_t left) {
  const ScaleLayout layout = to.transposed_layout();
  const int64_t bottom = std::min(to.rows, top + layout.block_cols());
  const int64_t width = std::min(kStrip, to.cols - left);
  std::array<uint32_t, kStrip> amaxes = {};
  for (int64_t row = top; row < bottom; ++row) {
    const auto* from = caster.source() + row * to.cols + left;
    ForVectors(width, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      hn::StoreU(hn::Max(hn::LoadU(kU, &amaxes[i]), MagnitudeBits(Load(from + i, n))), kU,
                 &amaxes[i]);
    });
  }
  std::array<float, kStrip> scales = {};
  for (int64_t i = 0; i < width; ++i) {
    scales[i] = caster.ScaleOfBlock(amaxes[i]);
    WriteScale(layout, to.transposed_block_scales.data, left + i, top, scales[i]);
  }
  std::array<uint8_t, kTile * kStrip> bytes = {};
  for (int64_t row = top; row < bottom; row += kTile) {
    const int64_t rows = std::min(kTile, bottom - row);
    for (int64_t i = 0; i < rows; ++i) {
      caster.Cast((row + i) * to.cols + left, width, &bytes[i * kStrip],
                  [&](int64_t at, int64_t) SHARD8_LAMBDA { return hn::LoadU(kF, &scales[at]); });
    }
    std::fill(bytes.begin() + rows * kStrip, bytes.end(), 0);
    for (int64_t col = 0; col < width; col += kTile) {
      TransposeTile(&bytes[col], kStrip,
                    to.transposed.as<uint8_t>() + (left + col) * layout.cols + row, layout.cols,
                    std::min(kTile, width - col));
    }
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

void CastAllVectors(Stream& stream, const CastArgs& args) {
  const Tensor& to = args.to;
  CastInParallel(stream, args, to.rows, CeilDiv(cpu::kGrain, to.cols),
                 [&](auto& caster, Range rows) HWY_ATTR {
                   for (int64_t row = rows.begin; row < rows.end; ++row) CastRow(caster, to, row);
                 });
  if (to.transposed.empty()) return;
  const int64_t height = to.transposed_layout().block_cols();
  const int64_t strips = CeilDiv(to.cols, kStrip);
  CastInParallel(stream, args, CeilDiv(to.rows, height) * strips,
                 CeilDiv(cpu::kGrain, height * kStrip), [&](auto& caster, Range range) HWY_ATTR {
                   for (int64_t i = range.begin; i < range.end; ++i) {
                     CastStrip(caster, to, i / strips * height, i % strips * kStrip);
                   }
                 });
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
  CastInParallel(
      stream, args, args.source.count, cpu::kGrain, [&](auto& caster, Range range) HWY_ATTR {
        ForSquareRows(layout, first + range.begin, first + range.end,
                      [&](int64_t place, int64_t begin, int64_t count) SHARD8_LAMBDA {
                        caster.Cast(begin - first, count, to.bytes.as<uint8_t>() + (begin - first),
                                    caster.ScaleOfBlock(amaxes[place]));
                      });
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
