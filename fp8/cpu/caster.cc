#include "fp8/cpu/caster.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <type_traits>

#include "device/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/caster.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "fp8/cpu/amax-inl.h"
#include "fp8/cpu/rounding-inl.h"
#include "fp8/cpu/tally-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<int16_t> kI16;
constexpr hn::ScalableTag<uint8_t> kBytes;
using Shorts = hn::Vec<decltype(kI16)>;

// The codes of a run fill a vector. Each half of a run is a `Split`.
constexpr int64_t kHalf = 2 * kLanes;
constexpr int64_t kRun = 2 * kHalf;

template <typename T>
constexpr bool kEvenAndOdd = std::is_same_v<T, Bf16>;

// Casts runs under positive and finite scales. If its amax ends as NaN, the bytes are wrong. It
// rounds as `RoundToCode` does, but leaves all that it can until the lanes are narrow.
template <typename T, DType kFormat>
class RunCaster {
 public:
  HWY_INLINE RunCaster() : amax_(hn::Zero(M::kD)) {}

  // The scales of neighbouring elements, in the order that `Cast` takes.
  static HWY_INLINE Split LoadScales(const float* scales) {
    const Floats low = hn::LoadU(kF, scales), high = hn::LoadU(kF, scales + kLanes);
    if constexpr (!kEvenAndOdd<T>) return {low, high};
    return {hn::ConcatEven(kF, high, low), hn::ConcatOdd(kF, high, low)};
  }

  HWY_INLINE void Cast(const T* from, const Split& first_scales, const Split& second_scales,
                       uint8_t* to) {
    const auto codes =
        hn::OrderedDemote2To(kBytes, Codes(from, first_scales), Codes(from + kHalf, second_scales));
    const auto signs =
        hn::OrderedDemote2To(hn::ScalableTag<int8_t>(), Signs(from), Signs(from + kHalf));
    hn::StoreU(hn::OrAnd(hn::Min(codes, hn::Set(kBytes, kE4M3 ? 0x7E : 0x7B)),
                         hn::BitCast(kBytes, signs), hn::Set(kBytes, 0x80)),
               kBytes, to);
  }

  HWY_INLINE uint32_t amax() const { return M::Largest(amax_); }

 private:
  using M = Magnitudes<T>;
  static constexpr bool kE4M3 = kFormat == DType::kE4M3;
  static constexpr int kMantissa = kE4M3 ? 3 : 2;
  static constexpr int kLeastExponent = 128 - (kE4M3 ? 7 : 15);
  static constexpr int kDropped = 23 - kMantissa;

  // Narrowing saturates, and so keeps the signs.
  static HWY_INLINE Shorts Signs(const T* from) {
    if constexpr (kEvenAndOdd<T>) return LoadLanes(kI16, from, kHalf);
    return hn::OrderedDemote2To(kI16, LoadLanes(kI32, from, kLanes),
                                LoadLanes(kI32, from + kLanes, kLanes));
  }

  // The sum's upper half is its exponent times 128, and its lower half counts the format's steps.
  // The result can reach 2^15, which only an unsigned 16-bit lane holds.
  static HWY_INLINE auto Place(Floats magnitude, Floats scale) {
    const Floats scaled = hn::Mul(magnitude, scale);
    const Words binade = hn::Max(hn::And(hn::BitCast(kU, scaled), SplatBits(kExponentBits)),
                                 SplatBits(kLeastExponent << 23));
    const Floats sum = hn::MulAdd(hn::BitCast(kF, binade), Splat(1 << kDropped), scaled);
    return hn::WidenMulPairwiseAdd(kI32, hn::BitCast(kI16, sum),
                                   hn::BitCast(kI16, SplatBits(1 << 16 | 128 >> kMantissa)));
  }

  // Without their signs, and not yet saturated.
  HWY_INLINE Shorts Codes(const T* from, const Split& scales) {
    const auto some = M::Read(from);
    amax_ = hn::Max(amax_, some);
    Shorts places;
    if constexpr (kEvenAndOdd<T>) {
      const auto [even, odd] = SplitPairs(hn::BitCast(kU, some));
      places = hn::BitCast(
          kI16, hn::Or(Place(even, scales[0]), hn::ShiftLeft<16>(Place(odd, scales[1]))));
    } else {
      const Words more = M::Read(from + kLanes);
      amax_ = hn::Max(amax_, more);
      places = hn::OrderedDemote2To(kI16, Place(hn::BitCast(kF, some), scales[0]),
                                    Place(hn::BitCast(kF, more), scales[1]));
    }
    const auto steps =
        hn::ShiftRight<7 - kMantissa>(hn::BitCast(hn::ScalableTag<uint16_t>(), places));
    return hn::Sub(hn::BitCast(kI16, steps),
                   hn::Set(kI16, (kLeastExponent + kDropped) << kMantissa));
  }

  typename M::Vector amax_;
};

// Casts the first `cols` columns, which are whole runs, and returns their amax.
template <typename T, DType kFormat>
HWY_INLINE uint32_t CastRuns(const CastArgs& args, const CastPart part, int64_t cols) {
  const T* const source = args.source.as<T>() + part.first;
  const int64_t stride = args.to.cols;
  RunCaster<T, kFormat> caster;
  if (part.scales.block_shift == 0) {
    for (int64_t col = 0; col < cols; col += kRun) {
      const Split first = caster.LoadScales(part.scales.At(0, col));
      const Split second = caster.LoadScales(part.scales.At(0, col + kHalf));
      for (int64_t row = 0; row < part.rows; ++row) {
        caster.Cast(source + row * stride + col, first, second,
                    part.to + row * part.to_stride + col);
      }
    }
    return caster.amax();
  }
  for (int64_t row = 0; row < part.rows; ++row) {
    for (int64_t col = 0; col < cols; col += kRun) {
      const T* from = source + row * stride + col;
      Prefetch<kRun>(from + part.ahead);
      Prefetch<kRun>(part.to + row * part.to_stride + col + part.ahead);
      const Floats first = Splat(*part.scales.At(row, col));
      const Floats second =
          kRun > PartScales::kMinBlock ? Splat(*part.scales.At(row, col + kHalf)) : first;
      caster.Cast(from, {first, first}, {second, second}, part.to + row * part.to_stride + col);
    }
  }
  return caster.amax();
}

// Casts the columns from `left` on, whatever their values and scales, and with every option.
template <typename T, DType kFormat>
HWY_INLINE void CastAny(const CastArgs& args, const CastPart part, int64_t left,
                        TensorState& seen) {
  constexpr bool kE4M3 = kFormat == DType::kE4M3;
  // Byte stores may alias the arguments, but not these.
  const T* const source = args.source.as<T>();
  const Dither dither = args.dither;
  const bool count = args.count;
  Words amax = hn::Zero(kU);
  Tally tally;
  for (int64_t row = 0; row < part.rows; ++row) {
    const int64_t first = part.first + row * args.to.cols;
    ForVectors(part.cols - left, [&](int64_t offset, int64_t n) SHARD8_LAMBDA {
      const int64_t col = left + offset;
      const Floats values = Load(source + first + col, n);
      const float* scale = part.scales.At(row, col);
      const Floats scales = part.scales.block_shift == 0 ? hn::LoadU(kF, scale) : Splat(*scale);
      amax = hn::Max(amax, MagnitudeBits(values));
      const Floats scaled = hn::Mul(values, scales);
      Floats clamped = hn::Min(hn::Abs(scaled), Splat(MaxValue(kFormat)));
      if (dither.on) clamped = RoundAtRandom(dither, clamped, first + col, kFormat);
      const Words code = RoundToCode<kE4M3 ? 3 : 2, kE4M3 ? 7 : 15>(clamped);
      const Words sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kU, scaled)), SplatBits(0x80));
      const Words byte = hn::IfThenElse(hn::RebindMask(kU, hn::IsNaN(scaled)), SplatBits(0x7F),
                                        hn::Or(code, sign));
      StoreLanes(hn::U8FromU32(byte), kU8, part.to + row * part.to_stride + col, n);
      if (count) tally.Count(values, scales, NearestValues(clamped, kFormat), kFormat, n);
    });
  }
  seen.amax = Larger(seen.amax, hn::ReduceMax(kU, amax));
  if (count) tally.AddTo(seen);
}

template <typename T, DType kFormat>
HWY_NOINLINE void CastAs(const CastArgs& args, const CastPart& part, TensorState& seen) {
  int64_t done = 0;
  if (!args.count && !args.dither.on && *part.scales.data > 0 && std::isfinite(*part.scales.data)) {
    // Whole MXFP8 blocks, so that the amax shows every NaN that has spoilt one of their scales.
    constexpr int64_t kMultiple = std::max(kRun, PartScales::kMinBlock);
    done = part.cols / kMultiple * kMultiple;
    const uint32_t amax = CastRuns<T, kFormat>(args, part, done);
    seen.amax = Larger(seen.amax, amax);
    if (std::isnan(FromBits(amax))) done = 0;
  }
  if (done < part.cols) CastAny<T, kFormat>(args, part, done, seen);
}

void CastRectangle(const CastArgs& args, const CastPart& part, TensorState& seen) {
  WithActivationType(args.source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
    args.to.bytes.dtype == DType::kE4M3 ? CastAs<T, DType::kE4M3>(args, part, seen)
                                        : CastAs<T, DType::kE5M2>(args, part, seen);
  });
}

}  // namespace
}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fp8 {

HWY_EXPORT(CastRectangle);

void CastOnCpu(const CastArgs& args, const CastPart& part, TensorState& seen) {
  HWY_DYNAMIC_DISPATCH(CastRectangle)(args, part, seen);
}

void CastInParallel(Stream& stream, const CastArgs& args, int64_t count, int64_t grain,
                    absl::FunctionRef<void(cpu::Range, TensorState& seen)> work) {
  std::mutex mutex;
  cpu::Workers::Of(stream).For(count, grain, [&](cpu::Range range) {
    TensorState seen = {};
    work(range, seen);
    const std::lock_guard lock(mutex);
    TensorState& state = *args.to.state;
    state.amax = Larger(state.amax, seen.amax);
    state.scale_max = Larger(state.scale_max, seen.scale_max);
    state.inverted_scale_min = Larger(state.inverted_scale_min, seen.inverted_scale_min);
    state.elements += seen.elements;
    state.saturated += seen.saturated;
    state.underflowed += seen.underflowed;
    state.energy.Add(seen.energy);
    state.error.Add(seen.error);
  });
}

}  // namespace shard8::fp8
#endif
