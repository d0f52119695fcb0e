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

// One block, after encoding and decoding with these random bits for each index.
template <typename Code>
Floats Recoded(absl::Span<const float> block, const auto& random) {
  const uint32_t base =
      Code::BaseFor(fp8::MagnitudeBits(std::ranges::max(block, {}, fp8::MagnitudeBits)));
  Floats values(block.size());
  for (size_t i = 0; i < block.size(); ++i) {
    values[i] = Code::Decode(Code::Encode(block[i], base, random(i)), base);
  }
  return values;
}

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
    stored_.dither = fp8::Dither::WithKey(SplitMix(key, turn_++));
    return stored_;
  }

  float& operator[](int64_t i) { return expected_[i]; }

  Floats Values() const {
    if (stored_.values.dtype != DType::kU8) return bench_.Get(stored_.values);
    const auto codes = bench_.GetRaw<uint8_t>(stored_.values);
    const auto bases = bench_.GetRaw<uint32_t>(stored_.bases);
    Floats values(codes.size());
    for (size_t i = 0; i < codes.size(); ++i) {
      values[i] = Code::Decode(codes[i], bases[i / kMomentBlock]);
    }
    return values;
  }

  void RoundAndCompare(Where where = Where::current()) {
    const fp8::Dither& dither = stored_.dither;
    const DType dtype = stored_.values.dtype;
    for (int64_t i = 0; i < std::ssize(expected_); ++i) {
      if (dtype == DType::kBF16) {
        expected_[i] = Decode(dtype, fsdp::Bf16Code::Encode(expected_[i], dither.Random(i)));
      } else if (dtype == DType::kU8 && i % kMomentBlock == 0) {
        std::ranges::copy(Recoded<Code>(absl::MakeSpan(expected_).subspan(i, kMomentBlock),
                                        [&](int64_t j) { return dither.Random(i + j); }),
                          &expected_[i]);
      }
    }
    ExpectEqual(Values(), expected_, where);
  }

 private:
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
  for (int64_t i = 0; i < count; ++i) {
    values[i] = i % 29 == 3 ? 0 : std::ldexp(values[i], -(i % 23));
  }
  return values;
}

double MeanOf(const Floats& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Over evenly spread random bits, `round` gives only the multiples of `gap` around `value`, and on
// average the value.
void ExpectUnbiased(double value, double gap, const auto& round, Where where = Where::current()) {
  constexpr uint32_t kDraws = 256;
  double sum = 0;
  for (uint32_t draw = 0; draw < kDraws; ++draw) {
    const float rounded = round(draw << 24);
    Expect(rounded == std::floor(value / gap) * gap || rounded == std::ceil(value / gap) * gap,
           where);
    sum += rounded;
  }
  Expect(std::abs(sum / kDraws - value) <= 2 * gap / kDraws, where);
}

TEST_CASE("Random rounding gives one of a value's two neighbours, and on average the value") {
  for (const float value : WildGradient(100, 1)) {
    const int exponent = value == 0 ? 0 : std::ilogb(value);
    ExpectUnbiased(value, std::ldexp(1, exponent - 7), [&](uint32_t random) {
      return Decode(DType::kBF16, fsdp::Bf16Code::Encode(value, random));
    });
    ExpectUnbiased(value, 1.0 / 32, [&](uint32_t random) {
      return Recoded<fsdp::MeanCode>({value, -127.0F / 32}, [&](int) { return random; })[0];
    });
    ExpectUnbiased(std::abs(value), std::ldexp(1, exponent - 3), [&](uint32_t random) {
      return Recoded<fsdp::SquareCode>({std::abs(value), 4}, [&](int) { return random; })[0];
    });
    CHECK(fsdp::Bf16Code::Nearest(value) == Encode(DType::kBF16, value));
  }
  CHECK(fsdp::Bf16Code::Nearest(0x1.01p0F) == 0x3F80);
  CHECK(fsdp::Bf16Code::Nearest(0x1.03p0F) == 0x3F82);
  // The NaN that a GPU computes.
  CHECK(fsdp::Bf16Code::Encode(std::bit_cast<float>(0x7FFFFFFF), ~0U) == 0x7FFF);
  CHECK(fsdp::Bf16Code::Encode(-INFINITY, ~0U) == 0xFF80);
}

TEST_CASE("A square that is too small for its block never becomes zero") {
  ExpectEqual(Recoded<fsdp::SquareCode>({1, 0x1p-31F, 0x1p-90F, 0}, [](int) { return 0U; }),
              {1, 0x1p-31F, 0x1.4p-32F, 0});
}

TEST_CASE("Decoded moments survive another encoding, at any magnitude") {
  const auto survives = []<typename Code>(Code, const Floats& block, uint32_t seed) {
    const auto random = [&](int i) { return static_cast<uint32_t>(SplitMix(seed, i)); };
    const Floats once = Recoded<Code>(block, random);
    return Recoded<Code>(once, [](int) { return 0U; }) == once &&
           Recoded<Code>(once, [](int) { return ~0U; }) == once;
  };
  for (int seed = 0; seed < Trials(20'000); ++seed) {
    Floats block = Random(3, seed);
    for (int i = 0; i < 3; ++i) block[i] = std::ldexp(block[i], seed % 265 - 145 - i * (seed % 23));
    Expect(survives(fsdp::MeanCode(), block, seed) && survives(fsdp::SquareCode(), block, seed));
  }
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

// Rounded to nearest, BF16 moments and 8-bit squares would not move at all.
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
  // Gradients of 1 and 0.5 give means of 0.75, and squares of 0.625.
  Floats first(kCount, 1);
  for (int64_t i = 0; i < kCount; i += 2) first[i] = 0.5F;
  step(bench.Put(first), 0);
  const View zeros = bench.Put(Floats(kCount));
  for (int i = 0; i < kSteps; ++i) step(zeros, 0.999F);
  // They fall by 9.5%. The mean of the 8-bit squares has a standard deviation of about 0.2%.
  CHECK(std::abs(MeanOf(means.Values()) / 0.75 - std::pow(0.999, kSteps)) < 0.007);
  CHECK(std::abs(MeanOf(squares.Values()) / 0.625 - std::pow(0.999, kSteps)) < 0.007);
}

}  // namespace
}  // namespace shard8::testing
