// Finds largest magnitudes. Highway includes this file once for each instruction set.

#if defined(SHARD8_FP8_CPU_AMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_FP8_CPU_AMAX_INL_H_
#undef SHARD8_FP8_CPU_AMAX_INL_H_
#else
#define SHARD8_FP8_CPU_AMAX_INL_H_
#endif

#include <cstdint>

#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;

// Magnitudes compare as their bits do, so BF16 need not be widened to find the largest.
template <typename T>
struct Magnitudes {
  using Bits = hwy::MakeUnsigned<T>;
  using Vector = hn::Vec<hn::ScalableTag<Bits>>;
  static constexpr hn::ScalableTag<Bits> kD = {};
  static constexpr int64_t kCount = hn::MaxLanes(kD);

  static HWY_INLINE Vector Read(const T* from, int64_t lanes = kCount) {
    return hn::AndNot(hn::SignBit(kD), LoadLanes(kD, from, lanes));
  }

  // As the bits of a float.
  static HWY_INLINE uint32_t Largest(Vector some) {
    return uint32_t{hn::ReduceMax(kD, some)} << 8 * (4 - sizeof(T));
  }
};

template <typename T>
HWY_INLINE uint32_t AmaxOf(const T* from, int64_t count) {
  using M = Magnitudes<T>;
  auto largest = hn::Zero(M::kD);
  ForVectors<M::kCount>(count, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
    largest = hn::Max(largest, M::Read(from + i, n));
  });
  return M::Largest(largest);
}

}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_FP8_CPU_AMAX_INL_H_
