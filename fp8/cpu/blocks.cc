#include "fp8/cpu/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/blocks.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "fp8/cpu/caster-inl.h"
#include "fp8/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

using cpu::Range;

constexpr int64_t kSquare = 128;
// Columns whose scales are found together, and then stay in cache.
constexpr int64_t kStrip = 128;

// A `ScaleRule` gives positive and finite scales, or NaN for a block that has a NaN.
bool IsPlain(float scale) { return !std::isnan(scale); }

template <typename AnyCaster>
void CastRow(AnyCaster& caster, const Tensor& to, int64_t row) {
  const ScaleLayout layout = to.layout();
  const int64_t width = layout.block_cols();
  void* const stored = to.block_scales.data;
  uint8_t* const bytes = to.bytes.as<uint8_t>();
  const auto scale_at = [&](int64_t col) SHARD8_LAMBDA {
    const int64_t count = std::min(width, layout.cols - col);
    const float scale =
        caster.ScaleOfBlock(AmaxOf(caster.source() + row * layout.cols + col, count));
    WriteScale(layout, stored, row, col, scale);
    return scale;
  };
  if (layout.mode == ScaleMode::kRow) {
    return caster.Cast(row * width, width, bytes + row * width, scale_at(0));
  }
  // Finding several blocks' scales before casting them hides how long each takes.
  const int shift = std::countr_zero(static_cast<uint64_t>(width));
  std::array<float, 16> scales = {};
  for (int64_t col = 0; col < layout.cols; col += std::ssize(scales) * width) {
    const int64_t count = std::min(std::ssize(scales) * width, layout.cols - col);
    bool plain = true;
    for (int64_t at = 0; at < count; at += width) {
      scales[at >> shift] = scale_at(col + at);
      plain &= IsPlain(scales[at >> shift]);
    }
    const int64_t first = row * layout.cols + col;
    caster.Cast(first, count, bytes + first, plain,
                [&](int64_t i) SHARD8_LAMBDA { return Splat(scales[i >> shift]); });
  }
}

// The scales of one block of each column of a strip.
struct StripScales {
  template <typename T, DType kFormat, bool kExtras>
  HWY_INLINE void Find(Caster<T, kFormat, kExtras>& caster, const Tensor& to, int64_t top,
                       int64_t left) {
    using M = Magnitudes<T>;
    const ScaleLayout layout = to.transposed_layout();
    const int64_t bottom = std::min(to.rows, top + layout.block_cols());
    const int64_t cols = to.cols;
    const int64_t width = std::min(kStrip, cols - left);
    std::array<typename M::Bits, kStrip> amaxes = {};
    const T* from = caster.source() + top * cols + left;
    for (int64_t row = top; row < bottom; ++row, from += cols) {
      M::ForEach(from, width, [&](int64_t i, auto some) SHARD8_LAMBDA {
        hn::StoreU(hn::Max(hn::LoadU(M::kD, &amaxes[i]), some), M::kD, &amaxes[i]);
      });
    }
    void* const stored = to.transposed_block_scales.data;
    plain = true;
    for (int64_t i = 0; i < width; ++i) {
      scales[i] = caster.ScaleOfBlock(M::AsFloatBits(amaxes[i]));
      plain &= IsPlain(scales[i]);
      WriteScale(layout, stored, left + i, top, scales[i]);
    }
  }

  std::array<float, kStrip> scales = {};
  bool plain = true;
};

// Casts the rows [top, bottom) of a strip, which are whole blocks, into the transpose.
template <typename AnyCaster>
void CastStrip(AnyCaster& caster, const Tensor& to, int64_t top, int64_t bottom, int64_t left) {
  const ScaleLayout layout = to.transposed_layout();
  const int64_t width = std::min(kStrip, to.cols - left);
  StripScales block;
  std::array<uint8_t, kPanel * kStrip> bytes;
  for (int64_t panel = top, next_block = top; panel < bottom; panel += kPanel) {
    const int64_t rows = std::min(kPanel, bottom - panel);
    for (int64_t row = panel; row < panel + rows; ++row) {
      if (row == next_block) {
        block.Find(caster, to, row, left);
        next_block += layout.block_cols();
      }
      caster.Cast(row * to.cols + left, width, &bytes[(row - panel) * kStrip], block.plain,
                  [&](int64_t i) SHARD8_LAMBDA { return hn::LoadU(kF, &block.scales[i]); });
    }
    TransposePanel(bytes.data(), kStrip, rows, width,
                   to.transposed.as<uint8_t>() + left * layout.cols + panel, layout.cols);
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
  const int64_t height = std::max(kPanel, to.transposed_layout().block_cols());
  const int64_t strips = CeilDiv(to.cols, kStrip);
  CastInParallel(stream, args, CeilDiv(to.rows, height) * strips,
                 CeilDiv(cpu::kGrain, height * kStrip), [&](auto& caster, Range range) HWY_ATTR {
                   for (int64_t i = range.begin; i < range.end; ++i) {
                     const int64_t top = i / strips * height;
                     CastStrip(caster, to, top, std::min(to.rows, top + height),
                               i % strips * kStrip);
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
