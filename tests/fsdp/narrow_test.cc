// The optimizers' kernels on narrow masters and moments.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "device/split_mix.h"
#include "fsdp/optim/kernels.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

using fsdp::kMomentBlock;

// A tensor on the device, and what the scalar functions say that it should hold.
template <typename Code>
class Shadowed {
 public:
  Shadowed(Bench& bench, DType dtype, int64_t count) : bench_(bench), expected_(count) {
    // The padding stays NaN, or the largest code.
    stored_ = {bench.New(dtype, RoundUp(count, fsdp::kOptimizerPack)).First(count),
               bench.New(DType::kU8, dtype == DType::kU8 ? fsdp::Stored::BaseBytes(count) : 0)};
    Must(bench.stream().Zero(stored_.values));
    Must(bench.stream().Zero(stored_.bases));
  }

  // With new random numbers.
  const fsdp::Stored& Next(uint64_t key) {
    const uint64_t bits = SplitMix(key, turn_++);
    stored_.dither = {.offset = static_cast<uint32_t>(bits),
                      .mask = static_cast<uint32_t>(bits >> 32)};
    return stored_;
  }

  float& operator[](int64_t i) { return expected_[i]; }

  Floats Values() const {
    if (stored_.values.dtype != DType::kU8) return bench_.Get(stored_.values);
    const auto codes = bench_.GetRaw<uint8_t>(stored_.values);
    const auto bases = bench_.GetRaw<uint16_t>(stored_.bases);
    Floats values(codes.size());
    for (size_t i = 0; i < codes.size(); ++i) {
      values[i] = std::bit_cast<float>(Code::Decode(codes[i], bases[i / kMomentBlock]));
    }
    return values;
  }

  void RoundAndCompare(Where where = Where::current()) {
    if (stored_.values.dtype == DType::kBF16) Round<fsdp::Bf16Code>();
    if (stored_.values.dtype == DType::kU8) {
      Round<Code>();
      for (size_t first = 0; first < expected_.size(); first += kMomentBlock) {
        const auto block = absl::MakeSpan(expected_).subspan(first, kMomentBlock);
        const float largest = std::ranges::max(block, {}, [](float x) { return std::abs(x); });
        const uint32_t base = Code::BaseFor(Code::Level(std::bit_cast<uint32_t>(largest)));
        for (float& value : block) {
          value = std::bit_cast<float>(
              Code::Decode(Code::Encode(std::bit_cast<uint32_t>(value), base), base));
        }
      }
    }
    ExpectEqual(Values(), expected_, where);
  }

 private:
  template <typename Short>
  void Round() {
    for (int64_t i = 0; i < std::ssize(expected_); ++i) {
      expected_[i] = std::bit_cast<float>(
          Short::RoundAtRandom(std::bit_cast<uint32_t>(expected_[i]), stored_.dither.Random(i)));
    }
  }

  Bench& bench_;
  fsdp::Stored stored_;
  Floats expected_;
  uint64_t turn_ = 0;
};

View Padded(Bench& bench, const Floats& values, DType dtype = DType::kF32) {
  const View view =
      bench.New(dtype, RoundUp(std::ssize(values), fsdp::kOptimizerPack)).First(std::ssize(values));
  bench.Set(view, values);
  return view;
}

// Zeros, and magnitudes that span more than a block's codes do.
Floats WildGradient(int64_t count, uint32_t seed) {
  Floats values = Random(count, seed);
  for (int64_t i = 0; i < count; ++i)
    values[i] = i % 29 == 3 ? 0 : std::ldexp(values[i], -(i % 23));
  return values;
}

double MeanOf(const Floats& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

TEST_CASE("Random rounding gives one of a value's two neighbours, and on average the value") {
  for (const float value : WildGradient(200, 1)) {
    int exponent = 0;
    std::frexp(value, &exponent);
    const double gap = std::ldexp(1, exponent - 8);
    double sum = 0;
    constexpr uint32_t kDraws = 1024;
    for (uint32_t draw = 0; draw < kDraws; ++draw) {
      const auto rounded = std::bit_cast<float>(
          fsdp::Bf16Code::RoundAtRandom(std::bit_cast<uint32_t>(value), draw << 22));
      Expect(rounded == std::floor(value / gap) * gap || rounded == std::ceil(value / gap) * gap);
      sum += rounded;
    }
    CHECK(std::abs(sum / kDraws - value) <= gap / kDraws);
    CHECK(fsdp::Bf16Code::RoundToNearest(std::bit_cast<uint32_t>(value)) >> 16 ==
          Encode(DType::kBF16, value));
  }
  // The first is the NaN that a GPU computes.
  CHECK(std::isnan(std::bit_cast<float>(fsdp::Bf16Code::RoundAtRandom(0x7FFFFFFF, ~0U))));
  CHECK(fsdp::Bf16Code::RoundAtRandom(0xFF800000, ~0U) == 0xFF800000);
}

TEST_CASE("A mean that is too small for its block becomes zero, and a square never does") {
  const auto through = []<typename Code>(Code, float value) {
    const uint32_t base = Code::BaseFor(Code::Level(std::bit_cast<uint32_t>(1.0F)));
    return std::bit_cast<float>(
        Code::Decode(Code::Encode(std::bit_cast<uint32_t>(value), base), base));
  };
  for (const float kept : {1.0F, 0x1.ep-1F, 0x1p-15F, 0.0F}) {
    CHECK(through(fsdp::MeanCode(), -kept) == -kept);
    CHECK(through(fsdp::SquareCode(), kept * 0x1p-16F) == kept * 0x1p-16F);
  }
  CHECK(through(fsdp::MeanCode(), 0x1p-16F) == 0);
  CHECK(through(fsdp::SquareCode(), 0x1p-90F) == 0x1.4p-32F);
}

TEST_CASE("The optimizers' kernels give the bits of scalar code, with every type of storage") {
  Bench bench;
  const DType masters = GENERATE(DType::kF32, DType::kBF16);
  const DType moments = GENERATE(DType::kF32, DType::kBF16, DType::kU8);
  // The last is shared among a CPU's threads.
  const int64_t count = GENERATE(5, 512, back_end::IsSlow() ? 2307 : 40'003);
  CAPTURE(Name(masters), Name(moments), count);
  const fsdp::OptimizerKernels& kernels = *Must(fsdp::OptimizerKernelsFor(bench.device()));
  Shadowed<fsdp::MeanCode> weights(bench, masters, count), means(bench, moments, count);
  Shadowed<fsdp::SquareCode> squares(bench, moments, count);
  for (uint32_t step = 0; step < 2; ++step) {
    const Floats gradient = WildGradient(count, step);
    const auto* gradients = Padded(bench, gradient).as<float>();
    Must(kernels.AdamW(bench.stream(), {weights.Next(0), means.Next(1), squares.Next(2), gradients,
                                        0.7F, 0.1F, 0.95F, 0.05F, 0.99F, 0.3F, 1.5F, 1e-8F}));
    for (int64_t i = 0; i < count; ++i) {
      const float g = gradient[i] * 0.7F;
      means[i] += 0.1F * (g - means[i]);
      squares[i] = 0.95F * squares[i] + 0.05F * g * g;
      weights[i] = weights[i] * 0.99F - 0.3F * means[i] / (std::sqrt(squares[i]) * 1.5F + 1e-8F);
    }
    weights.RoundAndCompare();
    means.RoundAndCompare();
    squares.RoundAndCompare();

    const View update = Padded(bench, Floats(count), DType::kBF16);
    Must(kernels.Momentum(bench.stream(), {means.Next(1), gradients, update, 0.7F, 0.9F, 0.1F}));
    Must(kernels.Descend(bench.stream(), {weights.Next(0), update, 0.99F, 0.3F}));
    for (int64_t i = 0; i < count; ++i) {
      const float g = gradient[i] * 0.7F;
      means[i] += 0.1F * (g - means[i]);
      weights[i] = weights[i] * 0.99F - 0.3F * Round(DType::kBF16, g + 0.9F * (means[i] - g));
    }
    weights.RoundAndCompare();
    means.RoundAndCompare();
  }
}

// Rounded to nearest, neither type would move at all.
TEST_CASE("Narrow moments decay at a beta of 0.999") {
  constexpr int64_t kCount = 2048;
  constexpr int kSteps = 100;
  Bench bench;
  const DType dtype = GENERATE(DType::kBF16, DType::kU8);
  const fsdp::OptimizerKernels& kernels = *Must(fsdp::OptimizerKernelsFor(bench.device()));
  Shadowed<fsdp::MeanCode> weights(bench, DType::kF32, kCount), means(bench, dtype, kCount);
  Shadowed<fsdp::SquareCode> squares(bench, dtype, kCount);
  const auto step = [&](View gradient, float beta) {
    Must(kernels.AdamW(bench.stream(),
                       {weights.Next(0), means.Next(1), squares.Next(2), gradient.as<float>(), 1,
                        1 - beta, beta, 1 - beta, 1, 0, 1, 1}));
  };
  step(bench.Put(Floats(kCount, 1)), 0);
  const View zeros = bench.Put(Floats(kCount));
  for (int i = 0; i < kSteps; ++i) step(zeros, 0.999F);
  // They fall by 0.095. An 8-bit mean of 2,048 of them has a standard deviation of 0.002.
  CHECK(std::abs(MeanOf(means.Values()) - std::pow(0.999, kSteps)) < 0.007);
  CHECK(std::abs(MeanOf(squares.Values()) - std::pow(0.999, kSteps)) < 0.007);
}

}  // namespace
}  // namespace shard8::testing
