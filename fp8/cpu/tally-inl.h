// What one thread's share of a cast has seen. Highway includes this file once for each instruction
// set.

#if defined(SHARD8_FP8_CPU_TALLY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_FP8_CPU_TALLY_INL_H_
#undef SHARD8_FP8_CPU_TALLY_INL_H_
#else
#define SHARD8_FP8_CPU_TALLY_INL_H_
#endif

#include <cstdint>

#include "device/cpu/simd-inl.h"
#include "fp8/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;

class Tally {
 public:
  HWY_INLINE Tally() : energy_(hn::Zero(kDoubles)), error_(hn::Zero(kDoubles)) {}

  HWY_INLINE void NoteScale(float scale) {
    scale_max_ = Larger(scale_max_, ToBits(scale));
    inverted_scale_min_ = Larger(inverted_scale_min_, ~ToBits(scale));
  }

  // `values` times `scales` have become the magnitudes `rounded`. Lanes past `count` are zero.
  HWY_INLINE void Count(Floats values, Floats scales, Floats rounded, DType format, int64_t count) {
    const Floats scaled = hn::Abs(hn::Mul(values, scales));
    const auto flushed = hn::Eq(rounded, hn::Zero(kF));
    const auto beyond = hn::Gt(scaled, Splat(SaturationThreshold(MaxValue(format))));
    elements_ += count;
    saturated_ += hn::CountTrue(kF, hn::AndNot(flushed, beyond));
    underflowed_ += hn::CountTrue(kF, hn::And(flushed, hn::Ne(values, hn::Zero(kF))));
    AddSquares(values, energy_);
    AddSquares(hn::IfThenElse(flushed, values, hn::Div(hn::Sub(scaled, rounded), scales)), error_);
  }

  HWY_INLINE void AddTo(TensorState& state) const {
    state.scale_max = Larger(state.scale_max, scale_max_);
    state.inverted_scale_min = Larger(state.inverted_scale_min, inverted_scale_min_);
    state.elements += elements_;
    state.saturated += saturated_;
    state.underflowed += underflowed_;
    state.energy.Add(static_cast<float>(hn::ReduceSum(kDoubles, energy_)));
    state.error.Add(static_cast<float>(hn::ReduceSum(kDoubles, error_)));
  }

 private:
  static constexpr hn::ScalableTag<double> kDoubles = {};
  using Doubles = hn::Vec<hn::ScalableTag<double>>;

  static HWY_INLINE void AddSquares(Floats values, Doubles& sums) {
    const Doubles low = hn::PromoteLowerTo(kDoubles, values);
    const Doubles high = hn::PromoteUpperTo(kDoubles, values);
    sums = hn::Add(sums, hn::MulAdd(low, low, hn::Mul(high, high)));
  }

  Doubles energy_, error_;
  uint64_t elements_ = 0, saturated_ = 0, underflowed_ = 0;
  uint32_t scale_max_ = 0, inverted_scale_min_ = 0;
};

}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_FP8_CPU_TALLY_INL_H_
