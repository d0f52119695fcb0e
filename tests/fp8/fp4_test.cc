#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "nlohmann/json.hpp"
#include "tests/fp8/fp4_reference.h"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"
#include "tests/fp8/quantized.h"
#include "tests/support/back_end.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

using fp8::Role;
using fp8::Scaling;

constexpr auto kFp4Variants =
    std::to_array<std::string_view>({"nvfp4", "plain_nvfp4", "floor", "rceil", "even"});

// They round to nearest.
fp8::Recipe Fp4Recipe(const Device& device, std::string_view variant) {
  using enum fp8::ScaleRounding;
  fp8::Recipe recipe =
      RecipeOn(device, variant.ends_with("nvfp4") ? Scaling::kNvfp4 : Scaling::kMxfp4);
  recipe.nvfp4 = {variant == "nvfp4", variant == "nvfp4", /*stochastic_rounding=*/false};
  if (variant == "rceil") recipe.scale_rounding = kRceil;
  if (variant == "even") recipe.scale_rounding = kEven;
  return recipe;
}

void ExpectFp4Cast(Bench& bench, const fp8::Recipe& recipe, Role role, const Floats& values,
                   int64_t rows, DType source = DType::kF32, Where where = Where::current()) {
  Lab lab(bench, recipe);
  const fp8::Tensor tensor = lab.CastMatrix(bench.Put(values, source), rows, role);
  Expect(ReadFp4(bench, tensor, false) == QuantizeFp4(values, rows, recipe, role), where);
  Expect(ReadFp4(bench, tensor, true) ==
             QuantizeFp4(Fp4Transpose(values, rows, recipe, role), tensor.cols, recipe, role),
         where);
  Expect(std::bit_cast<float>(StateOf(bench, tensor).amax) ==
             std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); })),
         where);
}

TEST_CASE("FP4 bytes and scales equal the reference in both orientations") {
  Bench bench;
  const std::string_view variant = GENERATE(from_range(kFp4Variants));
  int turn = 0;
  for (const auto& [rows, cols] :
       {std::pair<int64_t, int64_t>(1, 16), {23, 48}, {144, 80}, {37, 272}}) {
    for (const Role role : {Role::kWeight, ++turn % 2 == 0 ? Role::kInput : Role::kGradOutput}) {
      CAPTURE(variant, rows, cols, Name(role));
      // The spread of 2^24 gives NVFP4 scales that are subnormal, and some that are zero.
      const DType source = role == Role::kWeight && turn % 2 == 0 ? DType::kF32 : DType::kBF16;
      ExpectFp4Cast(bench, Fp4Recipe(bench.device(), variant), role,
                    Round(source, Uneven(rows, cols, turn)), rows, source);
    }
  }
}

TEST_CASE("Tiny, huge and all-zero FP4 tensors and blocks follow the reference") {
  Bench bench;
  const std::string_view variant = GENERATE(from_range(kFp4Variants));
  Floats holes = Round(DType::kBF16, Random(3 * 64, 1));
  std::fill_n(holes.begin(), 64 + 32, 0.0F);
  Floats outlier = holes;
  outlier.back() = 0x1p30F;
  // Significands on both sides of where MXFP4's roundings part.
  Floats edges(6 * 64);
  for (int i = 0; i < 6; ++i) edges[i * 65] = std::array{1.0F, 1.49F, 1.5F, 1.51F, 1.74F, 1.75F}[i];
  for (const Floats& values : {Floats(64, 0x1p-130F), Floats(64, 0), Floats(64, 0x1.8p127F), holes,
                               outlier, Round(DType::kBF16, edges)}) {
    CAPTURE(variant, values[0], values.back());
    for (const Role role : {Role::kInput, Role::kWeight}) {
      ExpectFp4Cast(bench, Fp4Recipe(bench.device(), variant), role, values,
                    std::ssize(values) / 64);
    }
  }
}

TEST_CASE("A value that is not finite reaches an FP4 tensor's product, and skips the step") {
  const std::string_view variant = GENERATE("nvfp4", "floor");
  OnRanks(1, [&](Rank& rank) {
    const fp8::Recipe recipe = Fp4Recipe(rank.device(), variant);
    for (const float bad : {NAN, INFINITY}) {
      Floats x(32, 1);
      x[19] = bad;
      const Products products = Multiply(rank, recipe, 1, x, Floats(16 * 32, 1), Floats(16, 1));
      Expect(!std::isfinite(products.y[0]) && !std::isfinite(products.dw[19]));
      Lab lab(rank, recipe);
      lab.Record(x);
      lab.Update(rank);
      ExpectEqual(rank.Get(lab.scaler().non_finite()), {1});
    }
  });
}

TEST_CASE("A weight in tiles has the same values in both orientations, and otherwise has not") {
  Bench bench;
  for (const std::string_view variant : {"nvfp4", "plain_nvfp4"}) {
    Lab lab(bench, Fp4Recipe(bench.device(), variant));
    const fp8::Tensor weight = lab.CastMatrix(bench.Put(Random(48 * 32, 1)), 48, Role::kWeight);
    CHECK((Transposed(ReadFp4(bench, weight, false).Values(), 48, 32) ==
           ReadFp4(bench, weight, true).Values()) == (variant == "nvfp4"));
  }
}

TEST_CASE("The three FP4 products match scalar ones, natively and emulated") {
  Bench bench;
  const std::string_view variant = GENERATE("nvfp4", "floor");
  for (const auto& [tokens, in, out] :
       {std::array<int64_t, 3>{1, 16, 16}, {23, 160, 144}, {144, 48, 32}, {5, 1072, 16}}) {
    const auto matrix = [](int64_t rows, int64_t cols, int seed) {
      return Round(DType::kBF16, Uneven(rows, cols, seed));
    };
    // So small that MXFP4's elements, once scaled, would be subnormal in BF16.
    const float tiny = variant == "floor" ? 0x1p-126F : 1;
    const Floats x = Scaled(matrix(tokens, in, 1), tiny), w = Scaled(matrix(out, in, 2), 0x1p30F),
                 dy = Scaled(matrix(tokens, out, 3), 0x1p30F);
    for (const bool emulate : {false, true}) {
      CAPTURE(variant, tokens, emulate);
      fp8::Recipe recipe = Fp4Recipe(bench.device(), variant);
      recipe.emulate |= emulate;
      const auto cast = [&](const Floats& values, int64_t rows, Role role, bool transposed) {
        if (!transposed) return QuantizeFp4(values, rows, recipe, role);
        return QuantizeFp4(Fp4Transpose(values, rows, recipe, role), std::ssize(values) / rows,
                           recipe, role);
      };
      const auto expect = [&](const Floats& actual, const Fp4Matrix& a, const Fp4Matrix& b) {
        ExpectClose(actual, Product(a.Values(), Transposed(b.Values(), b.rows, b.cols), b.cols),
                    2e-6);
      };
      const Products products = Multiply(bench, recipe, tokens, x, w, dy);
      expect(products.y, cast(x, tokens, Role::kInput, false), cast(w, out, Role::kWeight, false));
      expect(products.dx, cast(dy, tokens, Role::kGradOutput, false),
             cast(w, out, Role::kWeight, true));
      expect(products.dw, cast(dy, tokens, Role::kGradOutput, true),
             cast(x, tokens, Role::kInput, true));
    }
  }
}

TEST_CASE("MXFP4's bytes equal torchao's, and each variant's products equal PyTorch's") {
  Bench bench;
  const auto fixture = nlohmann::json::parse(ReadFile("tests/fp8/fp4.json"));
  const auto bytes = [](const std::string& hex) {
    std::string text;
    Expect(absl::HexStringToBytes(hex, &text));
    return std::vector<uint8_t>(text.begin(), text.end());
  };
  const auto floats = [&](const std::string& hex, DType dtype = DType::kF32) {
    return bench.Get(bench.PutRaw(bytes(hex), DType::kU8).Reinterpret(dtype));
  };
  const Floats x = floats(fixture["x"], DType::kBF16), w = floats(fixture["weight"], DType::kBF16),
               dy = floats(fixture["dy"], DType::kBF16);
  for (const std::string_view variant : kFp4Variants) {
    CAPTURE(variant);
    const fp8::Recipe recipe = Fp4Recipe(bench.device(), variant);
    const Products products = Multiply(bench, recipe, fixture["tokens"], x, w, dy);
    for (const auto& [name, actual] :
         {std::pair("y", products.y), {"dx", products.dx}, {"dw", products.dw}}) {
      ExpectClose(actual, floats(fixture[variant][name]), 2e-6);
    }
    if (recipe.scaling != Scaling::kMxfp4) continue;
    Lab lab(bench, recipe);
    const fp8::Tensor tensor = lab.CastMatrix(bench.Put(x), fixture["tokens"], Role::kInput);
    for (const bool transposed : {false, true}) {
      const Fp4Matrix actual = ReadFp4(bench, tensor, transposed);
      const nlohmann::json& torchao = fixture[variant][transposed ? "x_transposed" : "x"];
      CHECK((actual.bytes == bytes(torchao["bytes"]) && actual.scales == bytes(torchao["scales"])));
    }
  }
}

TEST_CASE("Stochastic rounding to FP4 takes a neighbour, without bias, anew in each orientation") {
  Bench bench;
  constexpr int64_t kSide = 64, kCasts = 8;
  const Scaling scaling = GENERATE(Scaling::kNvfp4, Scaling::kMxfp4);
  fp8::Recipe recipe = RecipeOn(bench.device(), scaling);
  recipe.stochastic_rounding = scaling == Scaling::kMxfp4;  // NVFP4 does so by default.
  recipe.nvfp4.hadamard = false;
  Lab lab(bench, recipe);
  for (const auto& [value, below, above] : {std::array{0.1F, 0.0F, 0.5F},
                                            {-1.4F, -1.0F, -1.5F},
                                            {4.5F, 4.0F, 6.0F},
                                            {3.0F, 3.0F, 4.0F}}) {
    // A 6 in every block, along both dimensions, makes its scale 1.
    const auto is_anchor = [](int64_t i) { return i / kSide % 16 == i % 16; };
    Floats values(kSide * kSide);
    for (int64_t i = 0; i < kSide * kSide; ++i) values[i] = is_anchor(i) ? 6 : value;
    std::array<double, 3> ups = {};  // In the tensor, in its transpose, and in both.
    for (int microbatch = 0; microbatch < kCasts; ++microbatch) {
      const fp8::Tensor tensor =
          lab.CastMatrix(bench.Put(values), kSide, Role::kGradOutput, 0, microbatch);
      const Floats rows = ReadFp4(bench, tensor, false).Values();
      const Floats columns = Transposed(ReadFp4(bench, tensor, true).Values(), kSide, kSide);
      for (int64_t i = 0; i < kSide * kSide; ++i) {
        if (is_anchor(i)) continue;
        const auto is_up = [&](float cast) {
          Expect(std::min(std::abs(cast - below), std::abs(cast - above)) < 1e-5);
          return std::abs(cast - above) < 1e-5 ? 1 : 0;
        };
        ups = {ups[0] + is_up(rows[i]), ups[1] + is_up(columns[i]),
               ups[2] + is_up(rows[i]) * is_up(columns[i])};
      }
    }
    const double count = kCasts * kSide * kSide * 15 / 16.0,
                 chance = (value - below) / (above - below);
    for (const int i : {0, 1, 2}) {
      CAPTURE(Name(scaling), value, i);
      const double p = i == 2 ? chance * chance : chance;
      CHECK(std::abs(ups[i] / count - p) <= 4 * std::sqrt(p * (1 - p) / count));
    }
  }
}

TEST_CASE("The SNR is that of all ranks' values and errors together, under every recipe") {
  const auto scaling = static_cast<Scaling>(GENERATE(range<size_t>(0, fp8::kScalingNames.size())));
  CAPTURE(Name(scaling));
  OnRanks(2, [&](Rank& rank) {
    const fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
    const auto values_of = [](int index) {
      return Round(DType::kBF16,
                   Scaled(Uneven(40 - 23 * index, 272, index), index == 0 ? 1e-6F : 3e-6F));
    };
    double energy = 0, error = 0, underflowed = 0, count = 0;
    const auto add = [&](const Floats& values, const Floats& cast) {
      for (size_t i = 0; i < values.size(); ++i, ++count) {
        energy += std::pow(values[i], 2);
        error += std::pow(values[i] - cast[i], 2);
        underflowed += values[i] != 0 && cast[i] == 0 ? 1 : 0;
      }
    };
    for (const int index : {0, 1}) {
      const Floats values = values_of(index);
      const int64_t rows = std::ssize(values) / 272;
      const Floats transposed = Fp4Transpose(values, rows, recipe, Role::kInput);
      if (recipe.is_fp4()) {
        add(values, QuantizeFp4(values, rows, recipe, Role::kInput).Values());
        add(transposed, QuantizeFp4(transposed, 272, recipe, Role::kInput).Values());
        continue;
      }
      add(values, Quantize(values, rows, scaling, Role::kInput).Values());
      if (recipe.scale_mode(Role::kInput) == ScaleMode::kTensor) continue;
      add(transposed, QuantizeTransposed(values, rows, scaling, Role::kInput).Values());
    }
    Lab lab(rank, recipe, {.statistics = true});
    const Floats own = values_of(rank.index());
    const auto step = [&] {
      const fp8::Tensor tensor = lab.CastMatrix(rank.Put(own), std::ssize(own) / 272, Role::kInput);
      Must(lab.scaler().Record(rank.stream(), {}, tensor));
      return lab.Update(rank);
    };
    const fp8::SlotReport report = step();
    Expect(std::abs(report.snr_db.value_or(0) - 10 * std::log10(energy / error)) < 1e-3);
    Expect(!recipe.is_fp4() || std::abs(report.underflowed - underflowed / count) < 1e-9);
    lab.scaler().TakeStatistics(false);
    const int64_t before = rank.ranks().traffic().all_reduces;
    Expect(!step().snr_db.has_value() && rank.ranks().traffic().all_reduces == before + 1);
  });
}

TEST_CASE("The SNR is 0 dB if all underflows, and absent if the cast is exact or not finite") {
  OnRanks(1, [&](Rank& rank) {
    const auto snr = [&](const Floats& values, int margin) {
      Lab lab(rank, Delayed({.margin = margin}), {.statistics = true});
      lab.Record(values);
      return lab.Update(rank).snr_db;
    };
    Expect(snr({1, -3}, 32) == 0.0);
    Expect(!snr({448, 2}, 0) && !snr({0, 0}, 0) && !snr({1, NAN}, 0) && !snr({1, INFINITY}, 0));
  });
}

TEST_CASE("What FP4 cannot do is refused by name") {
  Bench bench;
  ExpectError(fp8::CheckRecipe({.scaling = Scaling::kNvfp4, .weight = {.margin = 1}}),
              {"nvfp4 has no margin"});
  ExpectError(fp8::CheckRecipe({.scaling = Scaling::kNvfp4, .input = {.power_of_two = true}}),
              {"no power_of_two"});
  ExpectError(fp8::CheckRecipe({.scaling = Scaling::kMxfp4, .input = {.power_of_two = false}}),
              {"mxfp4", "needs power_of_two"});
  ExpectError(fp8::CheckRecipe({.scaling = Scaling::kMxfp4, .gradient_format = DType::kE4M3}),
              {"e2m1"});
  ExpectError(fp8::TensorBuffer::Create(bench.device(), DType::kE2M1x2, 4, 24, ScaleMode::kVector16)
                  .status(),
              {"multiple of 16"});

  const auto cast = [&](Lab& lab) {
    return lab.CastMatrix(bench.Put(Floats(16 * 32, 1)), 16, Role::kInput);
  };
  Lab fp4(bench, RecipeOn(bench.device(), Scaling::kMxfp4)),
      other(bench, RecipeOn(bench.device(), Scaling::kMxfp8));
  const fp8::Tensor x = cast(fp4);
  const View y = bench.New(DType::kF32, 16 * 32);
  ExpectError(fp8::LinearForward(bench.stream(), x, cast(other), y), {"FP4 multiplies only FP4"});
  CHECK(fp8::LinearForward(bench.stream(), x, x, y).ok() == (back_end::DeviceFlag() == "cpu"));
  const fp8::Recipe wide = {.bf16 = fp8::Bf16Products::All()};
  ExpectError(fp8::LinearForward(bench.stream(), x, x, y, {}, wide), {"forward product in bf16"});
  ExpectError(fp8::LinearInputGradient(bench.stream(), x, x, y, {}, wide),
              {"input gradient in bf16"});
  ExpectError(fp8::LinearWeightGradient(bench.stream(), x, x, y, {}, wide),
              {"weight gradient in bf16"});
}

}  // namespace
}  // namespace shard8::testing
