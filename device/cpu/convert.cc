#include "device/cpu/convert.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "device/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/convert.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {

using Halves = hn::Vec<decltype(kU16)>;

HWY_INLINE Floats PromoteHalves(Halves bits) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return hn::PromoteTo(kF, hn::BitCast(kF16, bits));
#else
  return FromF16Bits(hn::PromoteTo(kU, bits));
#endif
}

// Read as FP16, an FP8 code is too small by this factor.
constexpr float ShortfallOf(DType format) { return format == DType::kE4M3 ? 256 : 1; }

// Decodes two vectors of codes at a time. The values are too small by `ShortfallOf`.
template <DType kFormat>
HWY_INLINE std::array<Floats, 2> DecodeTwice(const uint8_t* bytes, int64_t count) {
  const hn::ScalableTag<int16_t> i16;
  const hn::Rebind<int8_t, decltype(i16)> i8;
  const auto codes = hn::PromoteTo(i16, LoadLanes(i8, bytes, count));
  auto bits = hn::ShiftLeft<8>(codes);  // E5M2 is the upper byte of FP16.
  if constexpr (kFormat == DType::kE4M3) {
    // One bit lower, E4M3 reads as FP16 with a bias that is too large by 8. The exponent's top bit
    // is then a copy of the sign. It must be 1 for NaN, the one code that carries when 1 is added.
    bits = hn::ShiftLeft<7>(codes);
    bits = hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(i16, 1 << 7)), hn::Set(i16, 1 << 14)));
  }
  const auto halves = hn::BitCast(hn::ScalableTag<uint16_t>(), bits);
  return {PromoteHalves(hn::LowerHalf(kU16, halves)), PromoteHalves(hn::UpperHalf(kU16, halves))};
}

// Writes `finish(values)` for `count` codes.
template <DType kFormat, typename Finish>
HWY_INLINE void DecodeRow(const uint8_t* codes, int64_t count, float* to, const Finish& finish) {
  ForVectors<2 * kLanes>(count, [&](int64_t at, int64_t n) SHARD8_LAMBDA {
    const auto [first, second] = DecodeTwice<kFormat>(codes + at, n);
    Store(finish(first), to + at, std::min(n, kLanes));
    if (n > kLanes) Store(finish(second), to + at + kLanes, n - kLanes);
  });
}

// `ScaleLayout::Read` along one row, for a mode whose scales are bytes.
template <ScaleMode kMode>
class ByteScales {
 public:
  HWY_INLINE ByteScales(const Operand& from, int64_t row)
      : codes_(static_cast<const uint8_t*>(from.scales.data) +
               ScaleLayout{kMode, from.matrix.rows, from.matrix.cols}.Index(row, 0)) {}

  HWY_INLINE float At(int64_t col) const {
    return kValues[codes_[ScaleLayout{kMode}.Index(0, col)]];
  }

 private:
  static constexpr auto kValues = [] {
    std::array<float, 256> values = {};
    for (uint32_t code = 0; code < values.size(); ++code) {
      values[code] = kMode == ScaleMode::kVector16 ? FromE4M3(code & 127) : FromE8M0(code);
    }
    return values;
  }();

  const uint8_t* codes_;
};

// Calls `body(col, count, scale)` for each part of a block's row that has one scale. `row` and
// `col` count from the block's corner.
template <typename Body>
HWY_INLINE void ForScales(const Operand& from, const Block& block, int64_t row, const Body& body) {
  if (from.scales.mode == ScaleMode::kVector32) {
    const ByteScales<ScaleMode::kVector32> scales(from, block.row + row);
    return ForVectors<32>(block.cols, [&](int64_t col, int64_t count) SHARD8_LAMBDA {
      body(col, count, scales.At(block.col + col));
    });
  }
  const ScaleLayout layout = from.layout();
  const int64_t width = layout.block_cols();
  for (int64_t col = 0; col < block.cols; col += width) {
    body(col, std::min(width, block.cols - col),
         static_cast<const float*>(
             from.scales.data)[layout.Index(block.row + row, block.col + col)]);
  }
}

template <typename T>
HWY_INLINE void WidenRows(const Matrix& from, Block block, float* to, int64_t stride) {
  const int64_t from_stride = from.cols;
  const T* row = from.view.as<T>() + block.row * from_stride + block.col;
  for (int64_t done = 0; done < block.rows; ++done, row += from_stride, to += stride) {
    ForVectors(block.cols,
               [=](int64_t i, int64_t n) SHARD8_LAMBDA { Store(Load(row + i, n), to + i, n); });
  }
}

template <DType kFormat>
HWY_NOINLINE void DecodeRows(const Operand from, Block block, float* to, int64_t stride) {
  constexpr float kFactor = ShortfallOf(kFormat);
  const auto exact = [](Floats value) SHARD8_LAMBDA {
    return kFactor == 1 ? value : hn::Mul(value, Splat(kFactor));
  };
  const uint8_t* codes = from.matrix.view.as<uint8_t>() + block.row * from.matrix.cols + block.col;
  for (int64_t row = 0; row < block.rows; ++row, codes += from.matrix.cols, to += stride) {
    if (from.scales.data == nullptr) {
      DecodeRow<kFormat>(codes, block.cols, to, exact);
      continue;
    }
    ForScales(from, block, row, [&](int64_t col, int64_t count, float scale) SHARD8_LAMBDA {
      // One multiplication gives the same bits as two, unless their factors' product overflows.
      if (!from.round_to_bf16 && std::abs(scale) <= FLT_MAX / kFactor) [[likely]] {
        return DecodeRow<kFormat>(codes + col, count, to + col, [=](Floats value) SHARD8_LAMBDA {
          return hn::Mul(value, Splat(kFactor * scale));
        });
      }
      DecodeRow<kFormat>(codes + col, count, to + col, [&](Floats value) SHARD8_LAMBDA {
        value = hn::Mul(exact(value), Splat(scale));
        return from.round_to_bf16 ? RoundToBf16(value) : value;
      });
    });
  }
}

// A vector of values, from half as many bytes.
HWY_INLINE Floats DecodeFp4(const uint8_t* pairs) {
  const hn::ScalableTag<uint64_t> u64;
  const auto bytes = hn::PromoteTo(u64, hn::LoadU(hn::Rebind<uint8_t, decltype(u64)>(), pairs));
  const Words codes = hn::BitCast(kU, hn::Or(bytes, hn::ShiftLeft<28>(bytes)));
  const Words size = hn::And(codes, SplatBits(7));
  const Floats normal = hn::BitCast(kF, hn::ShiftLeft<22>(hn::Add(size, SplatBits(126 << 1))));
  // Read as normal numbers, the codes 0 and 1 are 0.5 and 0.75.
  const Floats magnitude = hn::Min(normal, hn::MulSub(normal, Splat(2), Splat(1)));
  return hn::CopySignToAbs(magnitude, hn::BitCast(kF, hn::ShiftLeft<28>(codes)));
}

// Every scaled value is exact in BF16, so there is nothing to round.
template <ScaleMode kMode>
HWY_INLINE void DecodeFp4Rows(const Operand from, Block block, float* to, int64_t stride) {
  for (int64_t row = block.row; row < block.row + block.rows; ++row, to += stride) {
    const uint8_t* pairs =
        from.matrix.view.as<uint8_t>() + (row * from.matrix.cols + block.col) / 2;
    const ByteScales<kMode> scales(from, row);
    for (int64_t run = 0; run < block.cols; run += kFp8Multiple, pairs += kFp8Multiple / 2) {
      const Floats scale = Splat(kMode == ScaleMode::kTensor ? 1 : scales.At(block.col + run));
      for (int64_t at = 0; at < kFp8Multiple; at += kLanes) {
        Store(hn::Mul(DecodeFp4(pairs + at / 2), scale), to + run + at, kLanes);
      }
    }
  }
}

void WidenVectors(const Operand& from, const Block& block, float* to, int64_t stride) {
  const DType dtype = from.matrix.view.dtype;
  if (dtype == DType::kE4M3) {
    DecodeRows<DType::kE4M3>(from, block, to, stride);
  } else if (dtype == DType::kE5M2) {
    DecodeRows<DType::kE5M2>(from, block, to, stride);
  } else if (IsFp4(dtype) && from.scales.data == nullptr) {
    DecodeFp4Rows<ScaleMode::kTensor>(from, block, to, stride);
  } else if (IsFp4(dtype) && from.scales.mode == ScaleMode::kVector16) {
    DecodeFp4Rows<ScaleMode::kVector16>(from, block, to, stride);
  } else if (IsFp4(dtype)) {
    DecodeFp4Rows<ScaleMode::kVector32>(from, block, to, stride);
  } else {
    WithWideType(
        dtype, [&]<typename T>(T) SHARD8_LAMBDA { WidenRows<T>(from.matrix, block, to, stride); });
  }
}

void ReadScales(const Operand& operand, const Block& where, float* to, int64_t stride) {
  const Operand from = operand;  // The stores may alias the arguments, but not these.
  const Block block = where;
  for (int64_t row = 0; row < block.rows; ++row) {
    float* place = to + row;
    ForScales(from, block, row, [&](int64_t, int64_t, float scale) SHARD8_LAMBDA {
      *std::exchange(place, place + stride) = scale;
    });
  }
}

int64_t Target() { return HWY_TARGET; }

}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::cpu {

HWY_EXPORT(WidenVectors);
HWY_EXPORT(ReadScales);
HWY_EXPORT(Target);

void Widen(View from, float* to) {
  WidenBlock({{from, 1, from.count}}, {.rows = 1, .cols = from.count}, to, from.count);
}

void WidenBlock(const Operand& from, const Block& block, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(WidenVectors)(from, block, to, stride);
}

void PackScales(const Operand& from, const Block& block, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(ReadScales)(from, block, to, stride);
}

int64_t VectorTarget() { return HWY_DYNAMIC_DISPATCH(Target)(); }

}  // namespace shard8::cpu
#endif
