#include "fsdp/optim/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fsdp/optim/cpu/kernels.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/simd-inl.h"
#include "fp8/cpu/rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fsdp::HWY_NAMESPACE {
namespace {

using namespace fp8::HWY_NAMESPACE;

// The functions of encoding.h, on vectors.
template <int kDropped>
HWY_INLINE Words LevelsOf(Floats values, Words random) {
  const Words sum = hn::Add(MagnitudeBits(values), hn::ShiftRight<32 - kDropped>(random));
  return hn::ShiftRight<kDropped>(hn::Min(sum, SplatBits(fp8::kAllButSign)));
}

template <int kBits>
HWY_INLINE Words WithSignsOf(Floats values, Words codes) {
  return hn::OrAnd(codes, hn::ShiftRight<32 - kBits>(hn::BitCast(kU, values)),
                   SplatBits(1U << (kBits - 1)));
}

HWY_INLINE Words Encode(MeanCode, Floats values, uint32_t base, Words random) {
  const Floats steps = hn::Div(hn::Abs(values), Splat(fp8::FromBits(base)));
  const Floats largest = Splat(MeanCode::kLargest);
  const Floats fixed =
      hn::Mul(hn::IfThenElse(hn::Lt(steps, largest), steps, largest), Splat(0x1p16F));
  const Words whole = hn::BitCast(kU, hn::ConvertInRangeTo(hn::ScalableTag<int32_t>(), fixed));
  return WithSignsOf<8>(values, hn::ShiftRight<16>(hn::Add(whole, hn::ShiftRight<16>(random))));
}

HWY_INLINE Floats Decode(MeanCode, Words codes, uint32_t base) {
  const Words steps = hn::And(codes, SplatBits(MeanCode::kLargest));
  const Floats counted = hn::ConvertTo(kF, hn::BitCast(hn::ScalableTag<int32_t>(), steps));
  return hn::Or(hn::Mul(counted, Splat(fp8::FromBits(base))),
                hn::BitCast(kF, hn::ShiftLeft<24>(hn::Xor(codes, steps))));
}

HWY_INLINE Words Encode(SquareCode, Floats values, uint32_t base, Words random) {
  const Words levels = LevelsOf<SquareCode::kDropped>(values, random);
  return hn::Max(hn::Sub(hn::Max(levels, SplatBits(base)), SplatBits(base)),
                 hn::Min(levels, SplatBits(1)));
}

HWY_INLINE Floats Decode(SquareCode, Words codes, uint32_t base) {
  const Words bits = hn::ShiftLeft<SquareCode::kDropped>(hn::Add(codes, SplatBits(base)));
  return hn::BitCast(kF, hn::IfThenZeroElse(hn::Eq(codes, hn::Zero(kU)), bits));
}

// The next three give access to the block of a `Stored` that starts at `first`. Indices count from
// there. `Finish` follows the block's last `Put`.
class FloatBlock {
 public:
  HWY_INLINE FloatBlock(const Stored& stored, int64_t first)
      : values_(stored.values.as<float>() + first) {}

  HWY_INLINE Floats Get(int64_t i, int64_t n) const { return Load(values_ + i, n); }
  HWY_INLINE void Put(Floats values, int64_t i, int64_t n) { Store(values, values_ + i, n); }
  HWY_INLINE void Finish(int64_t /*count*/) {}

 private:
  float* values_;
};

class Bf16Block {
 public:
  HWY_INLINE Bf16Block(const Stored& stored, int64_t first)
      : values_(stored.values.as<Bf16>() + first),
        dither_(stored.dither),
        runs_(stored.runs),
        first_(first) {}

  HWY_INLINE Floats Get(int64_t i, int64_t n) const { return Load(values_ + i, n); }
  HWY_INLINE void Put(Floats values, int64_t i, int64_t n) {
    const Words levels = LevelsOf<16>(values, RandomWords(dither_, runs_.Distance(first_ + i)));
    StoreLanes(hn::TruncateTo(kU16, WithSignsOf<16>(values, levels)), kU16, values_ + i, n);
  }
  HWY_INLINE void Finish(int64_t /*count*/) {}

 private:
  Bf16* values_;
  fp8::Dither dither_;
  Stored::Runs runs_;
  int64_t first_;
};

template <typename Code>
class CodedBlock {
 public:
  HWY_INLINE CodedBlock(const Stored& stored, int64_t first)
      : codes_(stored.values.as<uint8_t>() + first),
        base_(stored.bases.as<uint32_t>() + first / kMomentBlock),
        old_base_(*base_),
        dither_(stored.dither),
        first_(stored.runs.Distance(first)),
        largest_(hn::Zero(kU)) {}

  HWY_INLINE Floats Get(int64_t i, int64_t n) const {
    return Decode(Code(), hn::PromoteTo(kU, LoadLanes(kU8, codes_ + i, n)), old_base_);
  }

  // Lanes past `n` were loaded as zeros, and so are zeros here.
  HWY_INLINE void Put(Floats values, int64_t i, int64_t /*n*/) {
    largest_ = hn::Max(largest_, MagnitudeBits(values));
    hn::StoreU(values, kF, &values_[i]);
  }

  HWY_INLINE void Finish(int64_t count) {
    const uint32_t base = *base_ = Code::BaseFor(hn::ReduceMax(kU, largest_));
    ForVectors(count, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      const Words codes =
          Encode(Code(), hn::LoadU(kF, &values_[i]), base, RandomWords(dither_, first_ + i));
      StoreLanes(hn::U8FromU32(codes), kU8, codes_ + i, n);
    });
  }

 private:
  uint8_t* codes_;
  uint32_t* base_;
  uint32_t old_base_;
  fp8::Dither dither_;
  int64_t first_;  // For `dither_`. No block reaches across a gap.
  Words largest_;
  std::array<float, kMomentBlock> values_;
};

// These call `body` with the `std::type_identity` of the blocks of weights, or of means and
// squares.
template <typename Body>
HWY_INLINE void WithWeightBlocks(const Stored& weights, const Body& body) {
  if (weights.values.dtype == DType::kBF16) return body(std::type_identity<Bf16Block>());
  body(std::type_identity<FloatBlock>());
}

template <typename Body>
HWY_INLINE void WithMomentBlocks(const Stored& means, const Body& body) {
  if (means.values.dtype != DType::kU8) {
    return WithWeightBlocks(means, [&](auto type) SHARD8_LAMBDA { body(type, type); });
  }
  body(std::type_identity<CodedBlock<MeanCode>>(), std::type_identity<CodedBlock<SquareCode>>());
}

// Calls `body(first, count)` for each block, on the stream's threads.
template <typename Body>
HWY_INLINE void ForBlocks(Stream& stream, int64_t count, const Body& body) {
  static_assert(cpu::kGrain % kMomentBlock == 0);
  cpu::Workers::Of(stream).For(count, cpu::kGrain, [&](cpu::Range range) HWY_ATTR {
    const Body local = body;  // No store can alias this copy, so its fields stay in registers.
    for (int64_t first = range.begin; first < range.end; first += kMomentBlock) {
      local(first, std::min(kMomentBlock, range.end - first));
    }
  });
}

template <typename Weights, typename Means, typename Squares>
void RunAdamW(Stream& stream, const AdamWArgs& args) {
  ForBlocks(stream, args.weights.values.count, [args](int64_t first, int64_t count) SHARD8_LAMBDA {
    Weights weights(args.weights, first);
    Means means(args.means, first);
    Squares squares(args.squares, first);
    ForVectors(count, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      const Floats g = hn::Mul(Load(args.gradients + first + i, n), Splat(args.gradient_scale));
      const Floats old_mean = means.Get(i, n);
      const Floats mean =
          hn::Add(old_mean, hn::Mul(Splat(args.one_minus_beta1), hn::Sub(g, old_mean)));
      const Floats square = hn::Add(hn::Mul(Splat(args.beta2), squares.Get(i, n)),
                                    hn::Mul(hn::Mul(Splat(args.one_minus_beta2), g), g));
      const Floats denominator =
          hn::Add(hn::Mul(hn::Sqrt(square), Splat(args.square_correction)), Splat(args.epsilon));
      weights.Put(hn::Sub(hn::Mul(weights.Get(i, n), Splat(args.decay)),
                          hn::Div(hn::Mul(Splat(args.step_size), mean), denominator)),
                  i, n);
      means.Put(mean, i, n);
      squares.Put(square, i, n);
    });
    means.Finish(count);
    squares.Finish(count);
  });
}

template <typename Means>
void RunMomentum(Stream& stream, const MomentumArgs& args) {
  ForBlocks(stream, args.means.values.count, [args](int64_t first, int64_t count) SHARD8_LAMBDA {
    Means means(args.means, first);
    ForVectors(count, [&](int64_t i, int64_t n) SHARD8_LAMBDA {
      const Floats g = hn::Mul(Load(args.gradients + first + i, n), Splat(args.gradient_scale));
      const Floats old_mean = means.Get(i, n);
      const Floats mean =
          hn::Add(old_mean, hn::Mul(Splat(args.one_minus_beta), hn::Sub(g, old_mean)));
      Store(hn::Add(g, hn::Mul(Splat(args.beta), hn::Sub(mean, g))),
            args.update.as<Bf16>() + first + i, n);
      means.Put(mean, i, n);
    });
    means.Finish(count);
  });
}

template <typename Weights>
void RunDescent(Stream& stream, const DescentArgs& args) {
  ForElements(stream, args.weights.values.count, [args](int64_t i, int64_t n) SHARD8_LAMBDA {
    Weights weights(args.weights, 0);
    weights.Put(hn::Sub(hn::Mul(weights.Get(i, n), Splat(args.decay)),
                        hn::Mul(Splat(args.step_size), Load(args.update.as<Bf16>() + i, n))),
                i, n);
  });
}

class VectorOptimizerKernels final : public OptimizerKernels {
 public:
  absl::Status AdamW(Stream& stream, const AdamWArgs& args) const override {
    WithWeightBlocks(args.weights, [&]<typename W>(std::type_identity<W>) SHARD8_LAMBDA {
      WithMomentBlocks(args.means,
                       [&]<typename M, typename S>(std::type_identity<M>, std::type_identity<S>)
                           SHARD8_LAMBDA { RunAdamW<W, M, S>(stream, args); });
    });
    return absl::OkStatus();
  }

  absl::Status Momentum(Stream& stream, const MomentumArgs& args) const override {
    WithMomentBlocks(args.means, [&]<typename M>(std::type_identity<M>, auto /*squares*/)
                                     SHARD8_LAMBDA { RunMomentum<M>(stream, args); });
    return absl::OkStatus();
  }

  absl::Status Descend(Stream& stream, const DescentArgs& args) const override {
    WithWeightBlocks(args.weights, [&]<typename W>(std::type_identity<W>)
                                       SHARD8_LAMBDA { RunDescent<W>(stream, args); });
    return absl::OkStatus();
  }

  absl::Status Normalize(Stream& stream, View x, const float* squares,
                         float epsilon) const override {
    const float norm = std::max(hn::GetLane(RoundToBf16(Splat(std::sqrt(*squares)))), epsilon);
    ForElements(stream, x.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
      Store(hn::Div(Load(x.as<Bf16>() + i, n), Splat(norm)), x.as<Bf16>() + i, n);
    });
    return absl::OkStatus();
  }

  absl::Status Combine(Stream& stream, float a, View x, float b, const float* y,
                       View to) const override {
    ForElements(stream, x.count, [=](int64_t i, int64_t n) SHARD8_LAMBDA {
      Store(
          hn::Add(hn::Mul(Splat(a), Load(x.as<Bf16>() + i, n)), hn::Mul(Splat(b), Load(y + i, n))),
          to.as<Bf16>() + i, n);
    });
    return absl::OkStatus();
  }
};

const OptimizerKernels* GetOptimizerKernels() {
  static const VectorOptimizerKernels kKernels;
  return &kKernels;
}

}  // namespace
}  // namespace shard8::fsdp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fsdp {

HWY_EXPORT(GetOptimizerKernels);
const OptimizerKernels* CpuOptimizerKernels() {
  return HWY_DYNAMIC_DISPATCH(GetOptimizerKernels)();
}

}  // namespace shard8::fsdp
#endif
