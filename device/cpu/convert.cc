#include "device/cpu/convert.h"

#include <algorithm>
#include <array>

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

// Decodes two vectors of codes at a time, by way of FP16.
template <DType kFormat>
HWY_INLINE std::array<Floats, 2> DecodeTwice(const uint8_t* bytes, int64_t count) {
  const hn::ScalableTag<int16_t> i16;
  const hn::Rebind<int8_t, decltype(i16)> i8;
  const auto* from = reinterpret_cast<const int8_t*>(bytes);
  const auto codes =
      hn::PromoteTo(i16, count == 2 * kLanes ? hn::LoadU(i8, from) : hn::LoadN(i8, from, count));
  auto bits = hn::ShiftLeft<8>(codes);  // E5M2 is the upper byte of FP16.
  if constexpr (kFormat == DType::kE4M3) {
    // One bit lower, E4M3 reads as FP16 with a bias that is too large by 8. The exponent's top bit
    // is then a copy of the sign. It must be 1 for NaN, the one code that carries when 1 is added.
    bits = hn::ShiftLeft<7>(codes);
    bits = hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(i16, 1 << 7)), hn::Set(i16, 1 << 14)));
  }
  const auto halves = hn::BitCast(hn::ScalableTag<uint16_t>(), bits);
  const auto widen = [](Halves half) SHARD8_LAMBDA {
    const Floats values = PromoteHalves(half);
    return kFormat == DType::kE4M3 ? hn::Mul(values, Splat(256.0F)) : values;
  };
  return {widen(hn::LowerHalf(kU16, halves)), widen(hn::UpperHalf(kU16, halves))};
}

// Writes `finish(values)` for `count` codes.
template <DType kFormat, typename Finish>
HWY_INLINE void DecodeRow(const uint8_t* codes, int64_t count, float* to, const Finish& finish) {
  const auto decode = [&](int64_t at, int64_t n) SHARD8_LAMBDA {
    const auto [first, second] = DecodeTwice<kFormat>(codes + at, n);
    Store(finish(first), to + at, std::min(n, kLanes));
    if (n > kLanes) Store(finish(second), to + at + kLanes, n - kLanes);
  };
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) decode(at, 2 * kLanes);
  if (at < count) decode(at, count - at);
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
HWY_INLINE void DecodeRows(const Operand from, Block block, float* to, int64_t stride) {
  const ScaleLayout layout = from.layout();
  const int64_t width = layout.block_cols();
  for (int64_t row = block.row; row < block.row + block.rows; ++row, to += stride) {
    const uint8_t* codes = from.matrix.view.as<uint8_t>() + row * layout.cols + block.col;
    if (from.scales.data == nullptr) {
      DecodeRow<kFormat>(codes, block.cols, to, [](Floats value) SHARD8_LAMBDA { return value; });
      continue;
    }
    for (int64_t at = 0; at < block.cols; at += width) {
      const Floats scale = Splat(layout.Read(from.scales.data, row, block.col + at));
      DecodeRow<kFormat>(codes + at, std::min(width, block.cols - at), to + at,
                         [&](Floats value) SHARD8_LAMBDA {
                           value = hn::Mul(value, scale);
                           return from.round_to_bf16 ? RoundToBf16(value) : value;
                         });
    }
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
  static constexpr auto kScales = [] {
    std::array<float, 256> scales = {};
    for (uint32_t code = 0; code < scales.size(); ++code) {
      scales[code] = kMode == ScaleMode::kVector16 ? FromE4M3(code & 127) : FromE8M0(code);
    }
    return scales;
  }();
  const ScaleLayout layout = {kMode, from.matrix.rows, from.matrix.cols};
  for (int64_t row = block.row; row < block.row + block.rows; ++row, to += stride) {
    const uint8_t* pairs = from.matrix.view.as<uint8_t>() + (row * layout.cols + block.col) / 2;
    const int64_t first = layout.Index(row, 0);
    for (int64_t run = 0; run < block.cols; run += kFp8Multiple, pairs += kFp8Multiple / 2) {
      Floats scale = Splat(1);
      if constexpr (kMode != ScaleMode::kTensor) {
        const auto* codes = static_cast<const uint8_t*>(from.scales.data);
        scale = Splat(kScales[codes[first + layout.Index(0, block.col + run)]]);
      }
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

int64_t Target() { return HWY_TARGET; }

}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::cpu {

HWY_EXPORT(WidenVectors);
HWY_EXPORT(Target);

void Widen(View from, float* to) {
  WidenBlock({{from, 1, from.count}}, {.rows = 1, .cols = from.count}, to, from.count);
}

void WidenBlock(const Operand& from, const Block& block, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(WidenVectors)(from, block, to, stride);
}

int64_t VectorTarget() { return HWY_DYNAMIC_DISPATCH(Target)(); }

}  // namespace shard8::cpu
#endif
