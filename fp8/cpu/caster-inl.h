// What the CPU's casts share. Highway includes this file once for each instruction set.

#if defined(SHARD8_FP8_CPU_CASTER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARD8_FP8_CPU_CASTER_INL_H_
#undef SHARD8_FP8_CPU_CASTER_INL_H_
#else
#define SHARD8_FP8_CPU_CASTER_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <mutex>

#include "device/cpu/simd-inl.h"
#include "fp8/cpu/rounding-inl.h"
#include "fp8/cpu/tally-inl.h"
#include "fp8/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;

// Magnitudes compare as their bits do, so BF16 need not be widened to find the largest.
template <typename T>
struct Magnitudes {
  using Bits = hwy::MakeSigned<T>;
  static constexpr hn::ScalableTag<Bits> kD = {};
  static constexpr int64_t kCount = hn::MaxLanes(kD);

  // Calls `take(index, magnitudes)` for each vector, and pads the last with zeros.
  template <typename Take>
  static HWY_INLINE void ForEach(const T* from, int64_t count, const Take& take) {
    const auto* bits = reinterpret_cast<const Bits*>(from);
    int64_t i = 0;
    for (; i + kCount <= count; i += kCount) {
      take(i, hn::AndNot(hn::SignBit(kD), hn::LoadU(kD, bits + i)));
    }
    if (i < count) take(i, hn::AndNot(hn::SignBit(kD), hn::LoadN(kD, bits + i, count - i)));
  }

  static uint32_t AsFloatBits(Bits bits) {
    return static_cast<uint32_t>(bits) << 8 * (4 - sizeof(T));
  }
};

template <typename T>
HWY_INLINE uint32_t AmaxOf(const T* from, int64_t count) {
  using M = Magnitudes<T>;
  auto largest = hn::Zero(M::kD);
  M::ForEach(from, count,
             [&](int64_t, auto some) SHARD8_LAMBDA { largest = hn::Max(largest, some); });
  return M::AsFloatBits(hn::ReduceMax(M::kD, largest));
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

inline constexpr int64_t kRun = 4 * kLanes;  // Its codes fill a vector.
using Run = std::array<Floats, 4>;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;

// The codes of values that are not NaN, under positive and finite scales. It rounds as
// `RoundToCode` does, but leaves all that it can until the lanes are narrow.
template <DType kFormat>
HWY_INLINE Bytes CodesOf(const Run& values, const Run& scales) {
  constexpr bool kE4M3 = kFormat == DType::kE4M3;
  constexpr int kMantissa = kE4M3 ? 3 : 2;
  constexpr int kLeastExponent = 128 - (kE4M3 ? 7 : 15);
  constexpr int kDropped = 23 - kMantissa;
  const hn::ScalableTag<int32_t> i32;
  const hn::ScalableTag<int16_t> i16;
  const hn::ScalableTag<int8_t> i8;
  const hn::ScalableTag<uint8_t> u8;
  // The sum's upper half is its exponent times 128, and its lower half counts the format's steps.
  const auto place = [&](int i) SHARD8_LAMBDA {
    const Floats magnitude = hn::Mul(hn::Abs(values[i]), scales[i]);
    const Words binade = hn::Max(hn::And(hn::BitCast(kU, magnitude), SplatBits(kExponentBits)),
                                 SplatBits(kLeastExponent << 23));
    const Floats sum = hn::MulAdd(hn::BitCast(kF, binade), Splat(1 << kDropped), magnitude);
    return hn::WidenMulPairwiseAdd(i32, hn::BitCast(i16, sum),
                                   hn::BitCast(i16, SplatBits(1 << 16 | 128 >> kMantissa)));
  };
  const auto codes = [&](int i) SHARD8_LAMBDA {
    const auto places = hn::OrderedDemote2To(i16, place(i), place(i + 1));
    return hn::Sub(hn::ShiftRight<7 - kMantissa>(places),
                   hn::Set(i16, (kLeastExponent + kDropped) << kMantissa));
  };
  // Narrowing saturates, and so keeps the signs.
  const auto signs = [&](int i) SHARD8_LAMBDA {
    return hn::OrderedDemote2To(i16, hn::BitCast(i32, values[i]), hn::BitCast(i32, values[i + 1]));
  };
  return hn::OrAnd(
      hn::Min(hn::OrderedDemote2To(u8, codes(0), codes(2)), hn::Set(u8, kE4M3 ? 0x7E : 0x7B)),
      hn::BitCast(u8, hn::OrderedDemote2To(i8, signs(0), signs(2))), hn::Set(u8, 0x80));
}

// One thread's share of a cast. Without `kExtras` it neither counts nor rounds at random.
template <typename T, DType kFormat, bool kExtras>
class Caster {
 public:
  HWY_INLINE explicit Caster(const CastArgs& args) : args_(args), amax_(hn::Zero(kU)) {}

  const T* source() const { return args_.source.as<T>(); }

  // Casts `count` elements of the source from `first` on. `scales(i)` gives those of the vector at
  // `first + i`. They are `plain` if all are positive and finite.
  template <typename ScaleLoader>
  HWY_INLINE void Cast(int64_t first, int64_t count, uint8_t* to, bool plain,
                       const ScaleLoader& scales) {
    for (int64_t done = 0; done < count;) {
      const bool in_runs = plain && !kExtras;
      if (in_runs) done = CastRuns(source() + first, done, count, to, scales);
      const int64_t end = in_runs ? std::min(done + kRun, count) : count;
      CastAny(first, done, end, to, scales);
      done = end;
    }
  }

  HWY_INLINE void Cast(int64_t first, int64_t count, uint8_t* to, float scale) {
    Cast(first, count, to, scale > 0 && std::isfinite(scale),
         [scale](int64_t) SHARD8_LAMBDA { return Splat(scale); });
  }

  // The scale of a block with this amax.
  HWY_INLINE float ScaleOfBlock(uint32_t amax) {
    const float scale = args_.scale.rule.For(amax);
    if (kExtras && CountsForRange(args_, amax)) tally_.NoteScale(scale);
    return scale;
  }

  HWY_INLINE void Publish() const {
    TensorState& state = *args_.to.state;
    state.amax = Larger(state.amax, hn::ReduceMax(kU, amax_));
    if (kExtras) tally_.AddTo(state);
  }

 private:
  template <typename ScaleLoader>
  HWY_INLINE void CastAny(int64_t first, int64_t begin, int64_t end, uint8_t* to,
                          const ScaleLoader& scales) {
    constexpr bool kE4M3 = kFormat == DType::kE4M3;
    const T* from = source() + first;
    Words amax = amax_;  // Byte stores may alias a member, but not this.
    ForVectors(end - begin, [&](int64_t offset, int64_t n) SHARD8_LAMBDA {
      const int64_t i = begin + offset;
      const Floats values = Load(from + i, n);
      amax = hn::Max(amax, MagnitudeBits(values));
      const Floats scaled = hn::Mul(values, scales(i));
      Floats clamped = hn::Min(hn::Abs(scaled), Splat(MaxValue(kFormat)));
      if (kExtras && args_.dither.on) {
        clamped = RoundAtRandom(args_.dither, clamped, first + i, kFormat);
      }
      const Words code = RoundToCode<kE4M3 ? 3 : 2, kE4M3 ? 7 : 15>(clamped);
      const Words sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kU, scaled)), SplatBits(0x80));
      const Words byte = hn::IfThenElse(hn::RebindMask(kU, hn::IsNaN(scaled)), SplatBits(0x7F),
                                        hn::Or(code, sign));
      StoreLanes(hn::U8FromU32(byte), kU8, to + i, n);
      if (!kExtras || !args_.count) return;
      tally_.Count(values, scales(i), NearestValues(clamped, kFormat), kFormat, n);
    });
    amax_ = amax;
  }

  // Casts whole runs from `done` on, up to the first with a NaN, and returns where it stopped.
  template <typename ScaleLoader>
  HWY_INLINE int64_t CastRuns(const T* from, int64_t done, int64_t count, uint8_t* to,
                              const ScaleLoader& scales) {
    Words amax = amax_;
    for (; done + kRun <= count; done += kRun) {
      Run values;
      Run factors;
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) {
        values[i] = Load(from + done + i * kLanes, kLanes);
        factors[i] = scales(done + i * kLanes);
      }
      PrefetchNextPage<kRun>(from + done);
      const Words largest = hn::Max(hn::Max(MagnitudeBits(values[0]), MagnitudeBits(values[1])),
                                    hn::Max(MagnitudeBits(values[2]), MagnitudeBits(values[3])));
      if (!hn::AllFalse(kF, hn::IsNaN(hn::BitCast(kF, largest)))) break;
      amax = hn::Max(amax, largest);
      hn::StoreU(CodesOf<kFormat>(values, factors), hn::ScalableTag<uint8_t>(), to + done);
    }
    amax_ = amax;
    return done;
  }

  const CastArgs& args_;
  Words amax_;
  Tally tally_;
};

// Cuts [0, count) among the stream's threads, and calls `work(caster, range)` on each.
template <typename Work>
void CastInParallel(Stream& stream, const CastArgs& args, int64_t count, int64_t grain,
                    const Work& work) {
  std::mutex mutex;
  cpu::Workers::Of(stream).For(count, grain, [&](cpu::Range range) HWY_ATTR {
    const auto run = [&](auto caster) SHARD8_LAMBDA {
      work(caster, range);
      const std::lock_guard lock(mutex);
      caster.Publish();
    };
    const bool extras = args.count || args.dither.on;
    WithActivationType(args.source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      if (args.to.bytes.dtype == DType::kE4M3) {
        extras ? run(Caster<T, DType::kE4M3, true>(args))
               : run(Caster<T, DType::kE4M3, false>(args));
      } else {
        extras ? run(Caster<T, DType::kE5M2, true>(args))
               : run(Caster<T, DType::kE5M2, false>(args));
      }
    });
  });
}

}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARD8_FP8_CPU_CASTER_INL_H_
