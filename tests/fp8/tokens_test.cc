// A layer that gets another number of tokens in each call, or none, as an expert does.

#include <array>
#include <cstdint>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/fp8/lab.h"
#include "tests/fp8/quantized.h"

namespace shard8::testing {
namespace {

// Product 0 of a lab, with one buffer for each role.
class Expert {
 public:
  static constexpr int64_t kIn = 48, kOut = 32, kMostTokens = 140;

  Expert(Bench& bench, const fp8::Recipe& recipe)
      : bench_(bench), recipe_(recipe), lab_(bench, recipe, {.statistics = true}) {
    for (const fp8::Role role : fp8::kRoles) {
      memory_.push_back(bench.New(DType::kU8, fp8::Tensor::BytesIn(recipe.format(role), kMostTokens,
                                                                   kIn, recipe.scale_mode(role))));
    }
  }

  Lab& lab() { return lab_; }

  void ZeroBuffers() const {
    for (const View buffer : memory_) Must(bench_.stream().Zero(buffer));
  }

  fp8::Tensor Place(fp8::Role role, int64_t rows, int64_t cols) const {
    return fp8::Tensor::Place(memory_[static_cast<int>(role)].data, recipe_.format(role), rows,
                              cols, recipe_.scale_mode(role));
  }

  fp8::Tensor CastAndRecord(fp8::Role role, const Floats& values, int64_t cols) {
    const fp8::Tensor tensor = Place(role, std::ssize(values) / cols, cols);
    Must(lab_.scaler().Cast(bench_.stream(), {.role = role}, bench_.Put(values), tensor, 0));
    Must(lab_.scaler().Record(bench_.stream(), {.role = role}, tensor));
    return tensor;
  }

  Products Run(const Floats& x_values, const Floats& w_values, const Floats& dy_values) {
    const fp8::Tensor x = CastAndRecord(fp8::Role::kInput, x_values, kIn);
    const fp8::Tensor w = CastAndRecord(fp8::Role::kWeight, w_values, kIn);
    const fp8::Tensor dy = CastAndRecord(fp8::Role::kGradOutput, dy_values, kOut);
    const View y = bench_.New(DType::kF32, x.rows * kOut);
    const View dx = bench_.New(DType::kF32, x.rows * kIn);
    const View dw = bench_.New(DType::kF32, kOut * kIn);
    Must(fp8::LinearForward(bench_.stream(), x, w, y, {}, recipe_));
    Must(fp8::LinearInputGradient(bench_.stream(), dy, w, dx, {}, recipe_));
    Must(fp8::LinearWeightGradient(bench_.stream(), dy, x, dw, {}, recipe_));
    return {bench_.Get(y), bench_.Get(dx), bench_.Get(dw)};
  }

 private:
  Bench& bench_;
  const fp8::Recipe recipe_;
  Lab lab_;
  std::vector<View> memory_;
};

fp8::Scaling EachScaling() {
  return static_cast<fp8::Scaling>(GENERATE(range(size_t{0}, fp8::kScalingNames.size())));
}

TEST_CASE("With no tokens, the weight gradient is its addend or zeros") {
  Bench bench;
  const fp8::Recipe recipe = RecipeOn(bench.device(), EachScaling());
  CAPTURE(Name(recipe.scaling));
  constexpr int64_t kWeights = Expert::kOut * Expert::kIn;
  const Products none = Expert(bench, recipe).Run({}, Random(kWeights, 1), {});
  ExpectEqual(none.dw, Floats(kWeights));

  const auto create = [&](fp8::Role role, int64_t cols) {
    return Must(fp8::TensorBuffer::Create(bench.device(), recipe.format(role), 0, cols,
                                          recipe.scale_mode(role)));
  };
  const fp8::TensorBuffer x = create(fp8::Role::kInput, Expert::kIn);
  const fp8::TensorBuffer dy = create(fp8::Role::kGradOutput, Expert::kOut);
  Must(Lab(bench, recipe).scaler().Cast(bench.stream(), {}, {}, x.tensor()));
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Floats before = Round(dtype, Random(kWeights, 2));
    const View addend = bench.Put(before, dtype);
    for (const View dw : {addend, bench.New(dtype, kWeights)}) {
      Must(fp8::LinearWeightGradient(bench.stream(), dy.tensor(), x.tensor(), dw, addend, recipe));
      ExpectEqual(bench.Get(dw), before);
    }
  }
  ExpectError(fp8::LinearWeightGradient(bench.stream(), {}, {}, {}, {}, recipe), {"lacks"});
}

TEST_CASE("A step with no tokens records nothing and moves no scale") {
  const fp8::Scaling scaling = EachScaling();
  OnRanks(1, [&](Rank& rank) {
    Expert expert(rank, RecipeOn(rank.device(), scaling));
    fp8::Scaler& scaler = expert.lab().scaler();
    const Floats w = Random(Expert::kOut * Expert::kIn, 1);
    // First with no history, and then with one.
    for (int round = 0; round < 2; ++round) {
      const fp8::ScalerState before = Must(scaler.SaveState(rank.stream()));
      const std::vector<fp8::SlotReport> earlier = Must(scaler.FinishUpdate());
      expert.Run({}, Scaled(w, 8), {});
      if (scaler.KnowsScale({})) {
        const fp8::Tensor x = expert.Place(fp8::Role::kInput, 0, Expert::kIn);
        const std::array<fp8::Slot, 1> input = {};
        Must(fp8::CastTo(rank.stream(), {},
                         Must(scaler.PrepareCast(rank.stream(), {}, x, {.record_in = input}))));
      }
      expert.lab().Update(rank);
      ExpectEqual(rank.Get(scaler.non_finite()), {0});
      Expect(Must(scaler.SaveState(rank.stream())).products == before.products);
      for (const fp8::SlotReport& old : earlier) {
        const fp8::SlotReport& report =
            expert.lab().Report(old.slot.role, old.slot.product.value());
        Expect(!report.ran && report.next_scale == old.next_scale);
      }
      expert.Run(Random(Expert::kIn, 2), w, Random(Expert::kOut, 3));
      Expect(expert.lab().Update(rank).ran);
    }
  });
}

TEST_CASE("A rank with no tokens follows the scales of a rank that has some") {
  OnRanks(2, [](Rank& rank) {
    Expert expert(rank, {});
    const int64_t tokens = rank.index();
    expert.Run(Floats(tokens * Expert::kIn, 2), Floats(Expert::kOut * Expert::kIn, 4),
               Floats(tokens * Expert::kOut, 1));
    const fp8::SlotReport input = expert.lab().Update(rank);
    // An empty tensor's own scale is no part of the range.
    Expect(input.next_scale == 224 && input.scale_min == 224 && input.scale_max == 224);
    Expect(expert.lab().Report(fp8::Role::kWeight).next_scale == 112);
  });
}

TEST_CASE("A buffer for the most tokens serves any fewer, whatever it held before") {
  Bench bench;
  const fp8::Recipe recipe = RecipeOn(bench.device(), EachScaling());
  for (const fp8::Role role : fp8::kRoles) {
    const auto bytes = [&](int64_t rows) {
      return fp8::Tensor::BytesIn(recipe.format(role), rows, Expert::kIn, recipe.scale_mode(role));
    };
    for (int64_t rows = 0; rows < 300; ++rows) Expect(bytes(rows) <= bytes(rows + 1));
  }
  Expert expert(bench, recipe), cleared(bench, recipe);
  const Floats w = Uneven(Expert::kOut, Expert::kIn, 1);
  for (const int tokens : {3, 140, 17, 0, 129, 1, 32}) {
    CAPTURE(Name(recipe.scaling), tokens);
    const Floats x = Uneven(tokens, Expert::kIn, tokens), dy = Uneven(tokens, Expert::kOut, 2);
    const Products reused = expert.Run(x, w, dy);
    cleared.ZeroBuffers();
    const Products fresh = cleared.Run(x, w, dy);
    ExpectEqual(reused.y, fresh.y);
    ExpectEqual(reused.dx, fresh.dx);
    ExpectEqual(reused.dw, fresh.dw);
  }
}

}  // namespace
}  // namespace shard8::testing
