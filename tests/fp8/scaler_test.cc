#include "fp8/scaler.h"

#include <cfloat>
#include <cmath>
#include <memory>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fp8/probes.h"

namespace shard8::testing {
namespace {

using fp8::Role;

// A scaler with two products.
class Lab {
 public:
  Lab(Rank& rank, const fp8::Recipe& recipe)
      : rank_(rank), scaler_(Must(fp8::Scaler::Create(rank.stream(), 2, recipe))) {}

  fp8::Scaler& scaler() { return *scaler_; }

  fp8::Tensor Cast(const Floats& values, Role role = Role::kInput, int product = 0) {
    const fp8::Tensor tensor =
        buffers_
            .emplace_back(Must(fp8::TensorBuffer::Create(rank_.device(), scaler_->format(role), 1,
                                                         std::ssize(values))))
            .tensor();
    Must(scaler_->Cast(rank_.stream(), {fp8::ProductId(product), role}, rank_.Put(values), tensor));
    return tensor;
  }

  fp8::Tensor Record(const Floats& values, Role role = Role::kInput, int product = 0) {
    const fp8::Tensor tensor = Cast(values, role, product);
    Must(scaler_->Record(rank_.stream(), {fp8::ProductId(product), role}, tensor));
    return tensor;
  }

  // Returns the report of product 0's input.
  fp8::SlotReport Update(fp8::Half half = fp8::Half::kBoth) {
    Must(scaler_->Update(rank_.stream(), rank_.ranks(), half));
    Must(rank_.ranks().Await(rank_.stream()));
    reports_ = scaler_->ReadReport();
    return reports_[0];
  }

  const fp8::SlotReport& Report(Role role, int product = 0) const {
    return reports_[static_cast<int>(role) * 2 + product];
  }

 private:
  Rank& rank_;
  std::unique_ptr<fp8::Scaler> scaler_;
  std::vector<fp8::TensorBuffer> buffers_;
  std::vector<fp8::SlotReport> reports_;
};

Floats ScalesAfter(Rank& rank, const fp8::Recipe& recipe, const Floats& amaxes) {
  Lab lab(rank, recipe);
  Floats scales;
  for (const float amax : amaxes) {
    lab.Record({amax / 2, -amax});
    scales.push_back(lab.Update().next_scale);
    Expect(StateOf(rank, lab.Cast({1})).scale == scales.back());
  }
  return scales;
}

TEST_CASE("A scale follows the largest amax of the history, and a zero records nothing") {
  OnRanks(1, [](Rank& rank) {
    const Floats amaxes = {2, 8, 1, 0, 1, 1, 1};
    ExpectEqual(ScalesAfter(rank, {.history = 4}, amaxes), {224, 56, 56, 56, 56, 56, 448});
    ExpectEqual(ScalesAfter(rank, {.history = 1}, amaxes), {224, 56, 448, 448, 448, 448, 448});
    ExpectEqual(ScalesAfter(rank, {.margin = 2}, {2, 7}), {56, 16});
    ExpectEqual(ScalesAfter(rank, {}, {1e-38F}), {FLT_MAX});
  });
}

TEST_CASE("With no history a tensor takes its own amax, or 1 if the recipe says so") {
  OnRanks(1, [](Rank& rank) {
    const Floats tiny = {1e-12F, -4e-12F};
    Lab own(rank, {});
    ExpectClose(Dequantized(rank, own.Record(tiny, Role::kGradient)), tiny, 1e-6);
    ExpectEqual(Dequantized(rank, own.Cast({0, 0})), {0, 0});
    own.Record({7}, Role::kGradient);
    own.Update();
    Expect(own.Report(Role::kGradient).scale_min == 8192);
    Expect(own.Report(Role::kGradient).scale_max == 57344 / 4e-12F);

    Lab one(rank, {.start_at_one = true});
    ExpectEqual(Dequantized(rank, one.Cast(tiny, Role::kGradient)), {0, 0});
  });
}

TEST_CASE("A tensor keeps its meaning after the scale moves on") {
  OnRanks(1, [](Rank& rank) {
    Lab lab(rank, {});
    const fp8::Tensor early = lab.Record({1, 2});
    lab.Record({1000});
    Expect(lab.Update().next_scale == 0.448F);
    ExpectClose(Dequantized(rank, early), {1, 2}, 1e-7);
  });
}

TEST_CASE("Ranks share amaxes, a layer that all skip stays as it was, and a cast records nothing") {
  OnRanks(3, [](Rank& rank) {
    Lab lab(rank, {.history = 1});
    if (rank.index() != 0) lab.Record({rank.index() == 1 ? 4.0F : 2.0F});
    lab.Record({1}, Role::kInput, 1);
    lab.Record({1}, Role::kWeight, 1);
    Expect(lab.Update().next_scale == 112);

    lab.Cast({64}, Role::kInput, 1);
    lab.Record({64}, Role::kWeight, 1);
    lab.Update();
    for (const Role role : {Role::kInput, Role::kWeight}) {
      Expect(!lab.Report(role, 1).ran && lab.Report(role, 1).next_scale == 448);
    }
  });
}

TEST_CASE("A non-finite amax on any rank is reported to all, and stays out of the history") {
  const int culprit = GENERATE(0, 1, 2);
  const float value = GENERATE(NAN, INFINITY);
  OnRanks(3, [&](Rank& rank) {
    Lab lab(rank, {});
    for (const bool bad : {false, true, false}) {
      lab.Record({bad && rank.index() == culprit ? value : 2});
      const fp8::SlotReport report = lab.Update();
      Expect(report.next_scale == 224 && std::isfinite(report.amax) == !bad);
      ExpectEqual(rank.Get(lab.scaler().non_finite()), {bad ? 1.0F : 0.0F});
    }
  });
}

TEST_CASE("The forward and backward halves update separately") {
  OnRanks(2, [](Rank& rank) {
    Lab lab(rank, {});
    lab.Record({2});
    lab.Record({7}, Role::kGradient);
    Expect(lab.Update(fp8::Half::kForward).next_scale == 224);
    Expect(lab.Report(Role::kGradient).next_scale == 0);
    lab.Record({448});
    Expect(lab.Update(fp8::Half::kBackward).next_scale == 224);
    Expect(lab.Report(Role::kGradient).next_scale == 8192);
    Expect(lab.Update(fp8::Half::kForward).next_scale == 1);
  });
}

TEST_CASE("A spike under an old scale saturates, and statistics count it over all ranks") {
  OnRanks(2, [](Rank& rank) {
    Lab lab(rank, {.statistics = true});
    lab.Record({0.3F});
    Expect(lab.Update().saturated == 0);
    const Floats values =
        rank.index() == 0 ? Floats{3, 0.3F, 0, 1e-9F} : Floats{1e-9F, 1e-9F, 0, 0};
    const fp8::Tensor tensor = lab.Record(values);
    if (rank.index() == 0) ExpectEqual(rank.Get(tensor.bytes), {448, 448, 0, 0});
    const fp8::SlotReport report = lab.Update();
    Expect(report.amax == 3 && report.saturated == 0.125 && report.underflowed == 0.375);
  });
}

TEST_CASE("A scaler refuses bad recipes, slots and formats") {
  OnRanks(1, [](Rank& rank) {
    ExpectError(fp8::Scaler::Create(rank.stream(), 1, {.history = 0}).status(), {"history"});
    ExpectError(fp8::Scaler::Create(rank.stream(), 1, {.margin = 33}).status(), {"margin"});
    Lab lab(rank, {});
    const fp8::Tensor tensor = lab.Cast({1});
    ExpectError(lab.scaler().Record(rank.stream(), {fp8::ProductId(2)}, tensor), {"product 2"});
    ExpectError(lab.scaler().Cast(rank.stream(), {.role = Role::kGradient}, rank.Put({1}), tensor),
                {"must be e5m2"});
  });
}

}  // namespace
}  // namespace shard8::testing
