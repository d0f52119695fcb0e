// Functions of fp8/rounding.h, on vectors. Highway includes this file once for each instruction
// set.

#if defined(SHARD8_FP8_CPU_ROUNDING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_FP8_CPU_ROUNDING_INL_H_
#undef SHARD8_FP8_CPU_ROUNDING_INL_H_
#else
#define SHARD8_FP8_CPU_ROUNDING_INL_H_
#endif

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

}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_FP8_CPU_ROUNDING_INL_H_
