#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "fp8/sharded_weights.h"
#include "nlohmann/json.hpp"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"
#include "tests/fp8/quantized.h"
#include "tests/support/back_end.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

using fp8::Role;
using fp8::Scaling;

TEST_CASE("Each recipe's bytes and scales equal the reference, also in partial blocks") {
  Bench bench;
  const Scaling scaling = GENERATE(from_range(kScalings));
  Lab lab(bench, RecipeOn(bench.device(), scaling));
  int turn = 0;
  for (const auto& [rows, cols] : {std::pair<int64_t, int64_t>(1, 1),
                                   {17, 5},
                                   {33, 656},
                                   {261, 139},
                                   {130, 300},
                                   {128, 128}}) {
    for (const Role role : {Role::kWeight, ++turn % 2 == 0 ? Role::kInput : Role::kGradOutput}) {
      const DType source = (turn + static_cast<int>(role)) % 2 == 0 ? DType::kF32 : DType::kBF16;
      CAPTURE(Name(scaling), rows, cols, Name(role), Name(source));
      const Floats values = Round(source, Uneven(rows, cols, turn));
      ExpectCast(bench, lab.CastMatrix(bench.Put(values, source), rows, role), values, scaling,
                 role);
    }
  }
}

TEST_CASE("Places of scales that no block uses hold zero") {
  Bench bench;
  for (const auto& [scaling, role, blocks] : {std::tuple(Scaling::kMxfp8, Role::kInput, 5 * 2),
                                              {Scaling::kBlockwise, Role::kInput, 5},
                                              {Scaling::kBlockwise, Role::kWeight, 1}}) {
    Lab lab(bench, RecipeOn(bench.device(), scaling));
    const View ones = bench.Put(Floats(240, 1));
    fp8::Tensor tensor = lab.CastMatrix(ones, 5, role);
    tensor.block_scales = bench.New(tensor.block_scales.dtype, tensor.block_scales.count);
    Must(lab.scaler().Cast(bench.stream(), {.role = role}, ones, tensor));
    // Of a power of two near 2^-8, only the top two bytes of a float are not zero.
    const auto bytes = bench.GetRaw<uint8_t>(tensor.block_scales);
    CHECK(std::ssize(bytes) - std::ranges::count(bytes, 0) ==
          (scaling == Scaling::kMxfp8 ? 1 : 2) * blocks);
  }
}

TEST_CASE("Tiny, huge and all-zero tensors, rows and blocks get finite scales") {
  Bench bench;
  const Scaling scaling = GENERATE(from_range(kScalings));
  Lab lab(bench, RecipeOn(bench.device(), scaling));
  Floats holes = Random(3 * 160, 1);
  std::fill_n(holes.begin(), 160 + 128, 0.0F);
  for (const Floats& values :
       {Floats(6, 1e-38F), Floats(6, 0), Floats(6, 3e38F), holes, Floats{-100, 1, 0}}) {
    for (const Role role : fp8::kRoles) {
      CAPTURE(Name(scaling), Name(role), values[0]);
      const fp8::Tensor tensor = lab.CastMatrix(bench.Put(values), 3, role);
      ExpectCast(bench, tensor, values, scaling, role);
      const Quantized cast = Read(bench, tensor);
      CHECK(std::ranges::all_of(cast.inverse_scales,
                                [](float s) { return std::isfinite(s) && s > 0; }));
      ExpectClose(cast.Values(), values, 0.125);
      if (values[0] == -100) CHECK(std::bit_cast<float>(StateOf(bench, tensor).amax) == 100);
    }
  }
}

TEST_CASE("Blocks get the reference's scales at every exponent, on both sides of a step") {
  Bench bench;
  // In the transpose of a row, each element has a block of its own. 448 is 1.75 times 2^8.
  Floats amaxes;
  for (uint32_t exponent = 0; exponent < 256; ++exponent) {
    for (const uint32_t fraction : {0U, 0x5FFFFFU, 0x600000U, 0x600001U}) {
      amaxes.push_back(std::bit_cast<float>(exponent << 23 | fraction));
    }
  }
  for (const Scaling scaling : {Scaling::kRowwise, Scaling::kBlockwise, Scaling::kMxfp8}) {
    CAPTURE(Name(scaling));
    Lab lab(bench, RecipeOn(bench.device(), scaling));
    ExpectCast(bench, lab.Cast(amaxes), amaxes, scaling, Role::kInput);
  }
}

TEST_CASE("A NaN in the last, partial block of mxfp8 reaches that whole block and no other") {
  Bench bench;
  Lab lab(bench, RecipeOn(bench.device(), Scaling::kMxfp8));
  Floats values = Random(2 * 82, 1);
  values.back() = NAN;
  ExpectCast(bench, lab.CastMatrix(bench.Put(values), 2, Role::kInput), values, Scaling::kMxfp8,
             Role::kInput);
}

TEST_CASE("A NaN at any place in a block reaches its bytes, every rank and no history") {
  const Scaling scaling = GENERATE(from_range(kScalings));
  OnRanks(2, [&](Rank& rank) {
    Lab lab(rank, RecipeOn(rank.device(), scaling));
    const fp8::ScalerState clean = Must(lab.scaler().SaveState(rank.stream()));
    for (int place = 0; place < 130; place += kSanitized ? 3 : 1) {
      Floats values(130, 2);
      values[place] = NAN;
      if (place % 2 == rank.index()) {
        ExpectCast(rank, lab.Record(values), values, scaling, Role::kInput);
      }
      Expect(std::isnan(lab.Update(rank).amax));
      ExpectEqual(rank.Get(lab.scaler().non_finite()), {1});
    }
    Expect(Must(lab.scaler().SaveState(rank.stream())).products == clean.products);
  });
}

TEST_CASE("Each recipe's three products match scalar ones, natively and emulated") {
  Bench bench;
  const Scaling scaling = GENERATE(from_range(kScalings));
  for (const auto& [tokens, in, out] :
       {std::array<int64_t, 3>{1, 16, 16}, {23, 160, 144}, {144, 48, 32}, {5, 400, 16}}) {
    const Floats x = Uneven(tokens, in, 1), w = Uneven(out, in, 2), dy = Uneven(tokens, out, 3);
    for (const bool emulate : {false, true}) {
      CAPTURE(Name(scaling), tokens, emulate);
      fp8::Recipe recipe = RecipeOn(bench.device(), scaling);
      recipe.emulate |= emulate;
      const auto expect = [&](const Floats& actual, const Quantized& a, const Quantized& b,
                              int64_t k) {
        const DType operands = recipe.emulate ? DType::kBF16 : DType::kF32;
        const Floats b_values = Transposed(b.Values(), std::ssize(b.codes) / k, k);
        ExpectClose(actual, Product(Round(operands, a.Values()), Round(operands, b_values), k),
                    back_end::Fp8SumTolerance(k));
      };
      const Products products = Multiply(bench, recipe, tokens, x, w, dy);
      expect(products.y, Quantize(x, tokens, scaling, Role::kInput),
             Quantize(w, out, scaling, Role::kWeight), in);
      expect(products.dx, Quantize(dy, tokens, scaling, Role::kGradOutput),
             QuantizeTransposed(w, out, scaling, Role::kWeight), out);
      expect(products.dw, QuantizeTransposed(dy, tokens, scaling, Role::kGradOutput),
             QuantizeTransposed(x, tokens, scaling, Role::kInput), RoundUp(tokens, 16));
    }
  }
}

TEST_CASE("The current and rowwise products agree with torchao's, and not with each other's") {
  Bench bench;
  const auto fixture = nlohmann::json::parse(ReadFile("tests/fp8/torchao.json"));
  for (const Scaling scaling : {Scaling::kCurrent, Scaling::kRowwise}) {
    CAPTURE(Name(scaling));
    const Products products = Multiply(bench, RecipeOn(bench.device(), scaling), fixture["tokens"],
                                       fixture["x"], fixture["weight"], fixture["dy"]);
    const auto& expected = fixture[Name(scaling)];
    const auto& other = fixture[scaling == Scaling::kCurrent ? "rowwise" : "current"];
    const double tolerance = back_end::Fp8SumTolerance(32);
    for (const auto& [name, actual] :
         {std::pair("y", products.y), {"dx", products.dx}, {"dw", products.dw}}) {
      ExpectClose(actual, expected[name], tolerance);
      CHECK_THROWS(ExpectClose(actual, other[name], 4 * tolerance));
    }
  }
}

TEST_CASE("Slices cut anywhere are cast like the whole weight, after one all-reduce") {
  const Scaling scaling = GENERATE(Scaling::kDelayed, Scaling::kCurrent, Scaling::kBlockwise);
  const int64_t first_cut = GENERATE(0, 1, 144 * 127 + 131, 144 * 129 + 16);
  OnRanks(3, [&](Rank& rank) {
    constexpr int64_t kRows = 160, kCols = 144;
    const std::array<int64_t, 4> cuts = {0, first_cut, kRows * kCols - 48, kRows * kCols};
    const int64_t begin = cuts[rank.index()], count = cuts[rank.index() + 1] - begin;
    const std::array<Floats, 2> values = {Uneven(kRows, kCols, 1),
                                          Scaled(Uneven(kRows, kCols, 2), 100)};
    std::vector<fp8::WeightSlice> slices;
    slices.reserve(values.size());
    for (const Floats& whole : values) {
      slices.push_back({kRows, kCols, begin, rank.Put(whole).Slice(begin, count),
                        rank.New(DType::kE4M3, kRows * kCols).Slice(begin, count)});
    }
    Lab lab(rank, RecipeOn(rank.device(), scaling));
    const auto weights = Must(fp8::ShardedWeights::Create(rank.stream(), lab.scaler(), slices));
    Must(weights->Cast(rank.stream(), rank.ranks(), {0, 1}));
    Must(rank.ranks().Await(rank.stream()));
    Expect(rank.ranks().traffic().all_reduces == 1);
    for (int product = 0; product < 2; ++product) {
      const Quantized expected = Quantize(values[product], kRows, scaling, Role::kWeight);
      ExpectEqual(rank.Get(slices[product].bytes),
                  {expected.codes.begin() + begin, expected.codes.begin() + begin + count});
      fp8::Tensor whole = weights->tensor(fp8::ProductId(product));
      whole.bytes = rank.New(DType::kE4M3, kRows * kCols);
      ExpectEqual(Read(rank, whole).inverse_scales, expected.inverse_scales);
    }
    slices[1].offset = kRows * kCols + 1;
    ExpectError(fp8::ShardedWeights::Create(rank.stream(), lab.scaler(), slices).status(),
                {"\"b\"", "within"});
  });
}

}  // namespace
}  // namespace shard8::testing
