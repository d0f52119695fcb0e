// Transposes bytes. Highway includes this file once for each instruction set.

#if defined(SHARD8_FP8_CPU_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_FP8_CPU_TRANSPOSE_INL_H_
#undef SHARD8_FP8_CPU_TRANSPOSE_INL_H_
#else
#define SHARD8_FP8_CPU_TRANSPOSE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;

inline constexpr int64_t kTile = 16;
// Rows that are cast and then transposed while in cache. They fill a cache line of the transpose.
inline constexpr int64_t kPanel = 64;

// The same 16 bytes of rows that are `stride` apart, as many as fill a vector.
template <typename D>
HWY_INLINE hn::Vec<D> LoadStacked(D d, const uint8_t* from, int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == kTile) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, LoadStacked(half, from + hn::MaxLanes(half) / kTile * stride, stride),
                       LoadStacked(half, from, stride));
  }
}

// Four perfect shuffles of 16 rows of 16 bytes transpose them. A wider vector does so for several
// such tiles, one below the other. Writes the first `cols` results.
template <int kRows = kTile>
HWY_INLINE void TransposeTile(const uint8_t* from, int64_t from_stride, uint8_t* to,
                              int64_t to_stride, int64_t cols) {
  const hn::FixedTag<uint8_t, kRows> d;
  using Row = hn::Vec<decltype(d)>;
  std::array<Row, kTile> rows;
  HWY_UNROLL(16)
  for (int i = 0; i < kTile; ++i) {
    rows[i] = LoadStacked(d, from + i * from_stride, kTile * from_stride);
  }
  HWY_UNROLL(4)
  for (int round = 0; round < 4; ++round) {
    const std::array<Row, kTile> old = rows;
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kTile / 2; ++i) {
      rows[2 * i] = hn::InterleaveLower(d, old[i], old[i + kTile / 2]);
      rows[2 * i + 1] = hn::InterleaveUpper(d, old[i], old[i + kTile / 2]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kTile; ++i) {
    if (i < cols) hn::StoreU(rows[i], d, to + i * to_stride);
  }
}

// Transposes up to `kPanel` rows, and pads them with zeros to a multiple of `kTile`.
inline void TransposePanel(const uint8_t* from, int64_t from_stride, int64_t rows, int64_t width,
                           uint8_t* to, int64_t to_stride) {
  constexpr int kStacked = 4 * kLanes;
  for (int64_t col = 0; col < width; col += kTile) {
    const int64_t cols = std::min(kTile, width - col);
    const uint8_t* const source = from + col;
    uint8_t* const target = to + col * to_stride;
    // Each line of the transpose lies in another page, where no processor would look.
    for (int64_t i = kTile; i < std::min(2 * kTile, width - col); ++i) {
      cpu::PrefetchToL2(target + i * to_stride);
    }
    int64_t row = 0;
    for (; cols == kTile && row + kStacked <= rows; row += kStacked) {
      TransposeTile<kStacked>(source + row * from_stride, from_stride, target + row, to_stride,
                              kTile);
    }
    for (; row < rows; row += kTile) {
      std::array<uint8_t, kTile * kTile> padded = {};
      for (int64_t i = 0; i < std::min(kTile, rows - row); ++i) {
        std::memcpy(&padded[i * kTile], source + (row + i) * from_stride, cols);
      }
      TransposeTile(padded.data(), kTile, target + row, to_stride, cols);
    }
  }
}

}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_FP8_CPU_TRANSPOSE_INL_H_
