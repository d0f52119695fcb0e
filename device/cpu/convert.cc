#include "device/cpu/convert.h"

#include <algorithm>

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

// E5M2 is the upper byte of FP16.
HWY_INLINE Floats DecodeE5M2(Halves codes) { return PromoteHalves(hn::ShiftLeft<8>(codes)); }

// Placed one bit lower, E4M3 reads as FP16 with a bias that is too large by 8.
HWY_INLINE Floats DecodeE4M3(Halves codes) {
  const Halves magnitude = hn::And(codes, hn::Set(kU16, 0x7F));
  const Halves nan = hn::VecFromMask(kU16, hn::Eq(magnitude, hn::Set(kU16, 0x7F)));
  const Halves sign = hn::ShiftLeft<8>(hn::Xor(codes, magnitude));
  return hn::Mul(PromoteHalves(hn::Or3(sign, hn::ShiftLeft<7>(magnitude), nan)), Splat(256.0F));
}

// Calls `body` with a function that loads codes of this format as floats.
template <typename Body>
HWY_INLINE void WithDecoder(DType format, const Body& body) {
  if (format == DType::kE4M3) {
    body([](const uint8_t* codes, int64_t n)
             SHARD8_LAMBDA { return DecodeE4M3(hn::PromoteTo(kU16, LoadLanes(kU8, codes, n))); });
  } else {
    body([](const uint8_t* codes, int64_t n)
             SHARD8_LAMBDA { return DecodeE5M2(hn::PromoteTo(kU16, LoadLanes(kU8, codes, n))); });
  }
}

void WidenVectors(View from, float* to) {
  if (IsFp8(from.dtype)) {
    WithDecoder(from.dtype, [&](auto decode) SHARD8_LAMBDA {
      const auto* codes = from.as<uint8_t>();
      ForVectors(from.count, [=](int64_t i, int64_t n)
                                 SHARD8_LAMBDA { Store(decode(codes + i, n), to + i, n); });
    });
  } else {
    WithWideType(from.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      const T* values = from.as<T>();
      ForVectors(from.count, [=](int64_t i, int64_t n)
                                 SHARD8_LAMBDA { Store(Load(values + i, n), to + i, n); });
    });
  }
}

void WidenScaledVectors(const Matrix& from, Scales scales, bool round_to_bf16, int64_t begin,
                        int64_t end, float* to) {
  const ScaleLayout layout = {scales.mode, from.rows, from.cols};
  const int64_t width = layout.block_cols();
  const auto* codes = from.view.as<uint8_t>();
  WithDecoder(from.view.dtype, [&](auto decode) SHARD8_LAMBDA {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t col = 0; col < layout.cols; col += width) {
        const Floats scale = Splat(layout.Read(scales.data, row, col));
        const int64_t first = row * layout.cols + col;
        ForVectors(std::min(width, layout.cols - col), [=](int64_t i, int64_t n) SHARD8_LAMBDA {
          const Floats value = hn::Mul(decode(codes + first + i, n), scale);
          Store(round_to_bf16 ? RoundToBf16(value) : value, to + first + i, n);
        });
      }
    }
  });
}

void NarrowVectors(const float* from, View addend, View to) {
  WithWideType(to.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
    const T* extra = addend.empty() ? nullptr : addend.as<T>();
    T* out = to.as<T>();
    ForVectors(to.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
      const Floats value = Load(from + i, n);
      Store(extra == nullptr ? value : hn::Add(value, Load(extra + i, n)), out + i, n);
    });
  });
}

const char* TargetName() {
  return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
}

}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::cpu {

HWY_EXPORT(WidenVectors);
HWY_EXPORT(WidenScaledVectors);
HWY_EXPORT(NarrowVectors);
HWY_EXPORT(TargetName);

void Widen(View from, float* to) { HWY_DYNAMIC_DISPATCH(WidenVectors)(from, to); }

void WidenScaled(const Matrix& from, Scales scales, bool round_to_bf16, int64_t begin, int64_t end,
                 float* to) {
  HWY_DYNAMIC_DISPATCH(WidenScaledVectors)(from, scales, round_to_bf16, begin, end, to);
}

void Narrow(const float* from, View addend, View to) {
  HWY_DYNAMIC_DISPATCH(NarrowVectors)(from, addend, to);
}

std::string_view InstructionSet() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace shard8::cpu
#endif
