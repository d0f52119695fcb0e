// Loads and stores of FP32 vectors from and to every float type. Highway includes this file once
// for each instruction set, hence the unusual guard.

#if defined(SHARD8_DEVICE_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_DEVICE_CPU_SIMD_INL_H_
#undef SHARD8_DEVICE_CPU_SIMD_INL_H_
#else
#define SHARD8_DEVICE_CPU_SIMD_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/cpu/cache.h"
#include "device/cpu/targets.h"
#include "device/cpu/workers.h"
#include "device/dtype.h"
#include "hwy/highway.h"

#undef SHARD8_LAMBDA
// Put after the parameters of a lambda that handles vectors.
#define SHARD8_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace shard8::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Bf16 = hwy::bfloat16_t;
using F16 = hwy::float16_t;

inline constexpr hn::ScalableTag<float> kF;
inline constexpr hn::ScalableTag<uint32_t> kU;
inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kU16;
inline constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> kU8;
inline constexpr hn::Rebind<F16, hn::ScalableTag<float>> kF16;
inline constexpr int64_t kLanes = hn::MaxLanes(kF);
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kF, value); }
HWY_INLINE Words SplatBits(uint32_t value) { return hn::Set(kU, value); }

// Calls `body(index, lanes)` for each `kStep` elements of [0, count). The last call may have fewer,
// and runs the same instructions, so an element's result does not depend on its position.
template <int64_t kStep = kLanes, typename Body>
HWY_INLINE void ForVectors(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kStep <= count; index += kStep) body(index, kStep);
  if (index < count) body(index, count - index);
}

// `ForVectors` on the stream's threads.
template <typename Body>
HWY_INLINE void ForElements(Stream& stream, int64_t count, const Body& body) {
  Workers::Of(stream).For(count, kGrain, [&](Range range) HWY_ATTR {
    const Body local = body;  // No store can alias this copy, so its fields stay in registers.
    ForVectors(range.size(),
               [&](int64_t i, int64_t n) SHARD8_LAMBDA { local(range.begin + i, n); });
  });
}

template <int64_t kCount, typename T>
HWY_INLINE void Prefetch(const T* from) {
  HWY_UNROLL(4)
  for (size_t byte = 0; byte < kCount * sizeof(T); byte += kCacheLine) {
    PrefetchToL2(reinterpret_cast<const std::byte*>(from) + byte);
  }
}

// For a loop that reads `kCount` elements in each turn, and does too much with them for the
// processor's own prefetcher, which stops at the end of a page, to keep ahead.
template <int64_t kCount, typename T>
HWY_INLINE void PrefetchNextPage(const T* from) {
  Prefetch<kCount * sizeof(T)>(reinterpret_cast<const std::byte*>(from) + 4096);
}

// Lanes past `lanes` load as zero and are not stored.
template <typename D>
HWY_INLINE hn::Vec<D> LoadLanes(D d, const void* from, int64_t lanes) {
  const auto* typed = static_cast<const hn::TFromD<D>*>(from);
  return lanes == int64_t{hn::MaxLanes(D())} ? hn::LoadU(d, typed) : hn::LoadN(d, typed, lanes);
}

template <typename D>
HWY_INLINE void StoreLanes(hn::Vec<D> values, D d, void* to, int64_t lanes) {
  auto* typed = static_cast<hn::TFromD<D>*>(to);
  if (lanes == int64_t{hn::MaxLanes(D())}) {
    hn::StoreU(values, d, typed);
  } else {
    hn::StoreN(values, d, typed, lanes);
  }
}

// The upper half of each word is the nearest BF16 value, ties to even.
HWY_INLINE Words RoundUpperHalves(Floats values) {
  const Words bits = hn::BitCast(kU, values);
  const Words odd = hn::And(hn::ShiftRight<16>(bits), SplatBits(1));
  return hn::IfThenElse(hn::RebindMask(kU, hn::IsNaN(values)), SplatBits(0x7FFF0000),
                        hn::Add(hn::Add(bits, SplatBits(0x7FFF)), odd));
}

HWY_INLINE Floats RoundToBf16(Floats values) {
  return hn::BitCast(kF, hn::And(RoundUpperHalves(values), SplatBits(~0xFFFFU)));
}

// Both values of each lane as BF16, in one word, as `AddProducts` takes them.
HWY_INLINE Floats RoundToPairs(Floats first, Floats second) {
  return hn::BitCast(kF, hn::OrAnd(hn::ShiftRight<16>(RoundUpperHalves(first)),
                                   RoundUpperHalves(second), SplatBits(~0xFFFFU)));
}

// Without F16C, Highway's own FP16 conversions do not keep infinity and NaN.
HWY_INLINE Floats FromF16Bits(Words bits) {
  const Words magnitude = hn::ShiftLeft<13>(hn::And(bits, SplatBits(0x7FFF)));
  // As a number of the smallest normal binade, a subnormal is too large by that binade's base.
  const auto subnormal = hn::Lt(magnitude, SplatBits(1U << 23));
  const auto special = hn::Ge(magnitude, SplatBits(31U << 23));
  const Words rebias =
      hn::IfThenElse(special, SplatBits(224U << 23),
                     hn::IfThenElse(subnormal, SplatBits(113U << 23), SplatBits(112U << 23)));
  const Floats value = hn::Sub(hn::BitCast(kF, hn::Add(magnitude, rebias)),
                               hn::IfThenElseZero(hn::RebindMask(kF, subnormal), Splat(0x1p-14F)));
  return hn::CopySignToAbs(value, hn::BitCast(kF, hn::ShiftLeft<16>(bits)));
}

// The code of the nearest value, ties to even, in a float format with these mantissa bits and this
// exponent bias. `magnitude` is finite and not negative.
template <int kMantissa, int kBias>
HWY_INLINE Words RoundToCode(Floats magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  // Adding a power of two whose last place is the format's spacing here lets the adder round. The
  // sum's low bits then count those spacings.
  const Floats binade =
      hn::Max(hn::BitCast(kF, hn::And(hn::BitCast(kU, magnitude), SplatBits(0x7F800000))),
              hn::BitCast(kF, SplatBits((128U - kBias) << 23)));
  const Words magic = hn::Add(hn::BitCast(kU, binade), SplatBits(uint32_t{kDropped} << 23));
  const Words steps = hn::Sub(hn::BitCast(kU, hn::Add(magnitude, hn::BitCast(kF, magic))), magic);
  const Words below = hn::Sub(hn::BitCast(kU, binade), SplatBits((128U - kBias) << 23));
  return hn::Add(hn::ShiftRight<kDropped>(below), steps);
}

HWY_INLINE Floats Load(const float* from, int64_t lanes) { return LoadLanes(kF, from, lanes); }

HWY_INLINE Floats Load(const Bf16* from, int64_t lanes) {
  return hn::BitCast(kF, hn::ShiftLeft<16>(hn::PromoteTo(kU, LoadLanes(kU16, from, lanes))));
}

HWY_INLINE Floats Load(const F16* from, int64_t lanes) {
  return FromF16Bits(hn::PromoteTo(kU, LoadLanes(kU16, from, lanes)));
}

HWY_INLINE void Store(Floats values, float* to, int64_t lanes) {
  StoreLanes(values, kF, to, lanes);
}

HWY_INLINE void Store(Floats values, Bf16* to, int64_t lanes) {
  const Words bits = hn::ShiftRight<16>(RoundUpperHalves(values));
  StoreLanes(hn::TruncateTo(kU16, bits), kU16, to, lanes);
}

HWY_INLINE void Store(Floats values, F16* to, int64_t lanes) {
  // 65536 is one step past the largest value, which is where infinity's code lies.
  const Words code = RoundToCode<10, 15>(hn::Min(hn::Abs(values), Splat(65536.0F)));
  const Words sign = hn::And(hn::ShiftRight<16>(hn::BitCast(kU, values)), SplatBits(0x8000));
  const Words bits =
      hn::IfThenElse(hn::RebindMask(kU, hn::IsNaN(values)), SplatBits(0x7FFF), hn::Or(code, sign));
  StoreLanes(hn::TruncateTo(kU16, bits), kU16, to, lanes);
}

// `Store` of two whole vectors, with half as many moves between lanes.
HWY_INLINE void StoreTwo(Floats first, Floats second, Bf16* to) {
  const hn::ScalableTag<int32_t> i32;
  const hn::ScalableTag<int16_t> i16;
  const auto bits = [&](Floats values) SHARD8_LAMBDA {
    return hn::ShiftRight<16>(hn::BitCast(i32, RoundUpperHalves(values)));
  };
  StoreLanes(hn::OrderedDemote2To(i16, bits(first), bits(second)), i16, to, 2 * kLanes);
}

// Up to `2 * kLanes` neighbouring elements, for work that treats each alone. BF16 is split into
// its even and its odd elements, which moves nothing between lanes.
using Split = std::array<Floats, 2>;

HWY_INLINE Split SplitPairs(Words pairs) {
  return {hn::BitCast(kF, hn::ShiftLeft<16>(pairs)),
          hn::BitCast(kF, hn::And(pairs, SplatBits(~0xFFFFU)))};
}

HWY_INLINE Split LoadSplit(const Bf16* from, int64_t count) {
  return SplitPairs(hn::BitCast(kU, LoadLanes(hn::ScalableTag<uint16_t>(), from, count)));
}

HWY_INLINE Split LoadSplit(const float* from, int64_t count) {
  if (count <= kLanes) return {Load(from, count), hn::Zero(kF)};
  return {Load(from, kLanes), Load(from + kLanes, count - kLanes)};
}

HWY_INLINE void StoreSplit(const Split& values, Bf16* to, int64_t count) {
  const hn::ScalableTag<uint16_t> u16;
  StoreLanes(hn::BitCast(u16, RoundToPairs(values[0], values[1])), u16, to, count);
}

HWY_INLINE void StoreSplit(const Split& values, float* to, int64_t count) {
  Store(values[0], to, std::min(count, kLanes));
  if (count > kLanes) Store(values[1], to + kLanes, count - kLanes);
}

// Writes words of two rows' neighbouring elements. A null `second` stands for zeros.
HWY_INLINE void PairTwoRows(const Bf16* first, const Bf16* second, float* to, int64_t count) {
  ForVectors(count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
    const Floats low = hn::BitCast(kF, hn::PromoteTo(kU, LoadLanes(kU16, first + i, n)));
    Store(second == nullptr ? low : hn::Or(low, Load(second + i, n)), to + i, n);
  });
}

// Calls `body` with a value of the C++ type that stands for `dtype`: FP32 or BF16.
template <typename Body>
HWY_INLINE void WithActivationType(DType dtype, const Body& body) {
  if (dtype == DType::kBF16) {
    body(Bf16{});
  } else {
    body(float{});
  }
}

// The same, also for FP16.
template <typename Body>
HWY_INLINE void WithWideType(DType dtype, const Body& body) {
  if (dtype == DType::kF16) {
    body(F16{});
  } else {
    WithActivationType(dtype, body);
  }
}

}  // namespace shard8::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_DEVICE_CPU_SIMD_INL_H_
