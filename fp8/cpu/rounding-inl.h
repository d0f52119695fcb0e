// Functions of fp8/rounding.h, on vectors. Highway includes this file once for each instruction
// set.

#if defined(SHARD8_FP8_CPU_ROUNDING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_FP8_CPU_ROUNDING_INL_H_
#undef SHARD8_FP8_CPU_ROUNDING_INL_H_
#else
#define SHARD8_FP8_CPU_ROUNDING_INL_H_
#endif

#include <cfloat>
#include <cstdint>

#include "device/cpu/simd-inl.h"
#include "fp8/rounding.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;

HWY_INLINE Words MagnitudeBits(Floats values) { return hn::BitCast(kU, hn::Abs(values)); }

// `Dither::Mix`.
HWY_INLINE Words Mix(Words bits) {
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), SplatBits(Dither::kFirstFactor));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<13>(bits)), SplatBits(Dither::kSecondFactor));
  return hn::Xor(bits, hn::ShiftRight<16>(bits));
}

// `Dither::Random` of the elements from `index` on.
HWY_INLINE Words RandomWords(const Dither& dither, int64_t index) {
  const Words indices =
      hn::Add(hn::Iota(kU, 0), SplatBits(static_cast<uint32_t>(index) + dither.offset));
  return Mix(hn::Xor(Mix(indices), SplatBits(dither.mask)));
}

// `Dither::GapAt`.
HWY_INLINE Floats GapsAt(Floats magnitude, DType format) {
  const Floats binade = hn::And(magnitude, hn::BitCast(kF, SplatBits(kExponentBits)));
  return hn::Mul(hn::Max(binade, Splat(Dither::MinNormal(format))), Splat(Dither::Epsilon(format)));
}

// `NearestValue`, for magnitudes within the format's range.
HWY_INLINE Floats NearestValues(Floats magnitude, DType format) {
  const Floats large = hn::Mul(GapsAt(magnitude, format), Splat(0x1p23F));
  return hn::Sub(hn::Add(magnitude, large), large);
}

// `Dither::Round`, for magnitudes within the format's range.
HWY_INLINE Floats RoundAtRandom(const Dither& dither, Floats magnitude, int64_t index,
                                DType format) {
  const Words random = hn::ShiftRight<8>(RandomWords(dither, index));
  const Floats uniform =
      hn::Mul(hn::ConvertTo(kF, hn::BitCast(hn::ScalableTag<int32_t>(), random)), Splat(0x1p-24F));
  const Floats gap = GapsAt(magnitude, format);
  const Floats gaps =
      hn::Mul(magnitude, hn::BitCast(kF, hn::Sub(SplatBits(254U << 23), hn::BitCast(kU, gap))));
  const Floats below = hn::Floor(gaps);
  const Floats up = hn::IfThenElseZero(hn::Lt(uniform, hn::Sub(gaps, below)), Splat(1));
  return hn::Mul(hn::Add(below, up), gap);
}

// `ScaleRule::For`.
HWY_INLINE Floats ScalesFor(const ScaleRule& rule, Floats amax) {
  if (rule.rounding == ScaleRule::kE8M0) {
    const Words least = hn::BitCast(kU, hn::Mul(amax, Splat(1 / rule.limit)));
    const Words ceiling = hn::And(hn::Add(least, SplatBits(0x7FFFFF)), SplatBits(kExponentBits));
    const Words inverse = hn::IfThenElseZero(hn::Gt(least, SplatBits(1U << 22)), ceiling);
    // The smallest scale is subnormal.
    const Words scale =
        hn::Max(hn::Sub(SplatBits(254U << 23), hn::Min(inverse, SplatBits(254U << 23))),
                SplatBits(1U << 22));
    return hn::IfThenElse(hn::IsNaN(amax), Splat(FromE8M0(255)), hn::BitCast(kF, scale));
  }
  const auto usable = hn::And(hn::Gt(amax, hn::Zero(kF)), hn::IsFinite(amax));
  const Floats exact = hn::Clamp(hn::Div(Splat(rule.limit), amax), Splat(FLT_MIN), Splat(FLT_MAX));
  const Words kept = SplatBits(rule.rounding == ScaleRule::kExact ? ~0U : kExponentBits);
  return hn::IfThenElse(usable, hn::And(exact, hn::BitCast(kF, kept)), Splat(1));
}

}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_FP8_CPU_ROUNDING_INL_H_
