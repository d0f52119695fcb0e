#include "fp8/scaler.h"

#include <cfloat>
#include <cmath>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/fp8/lab.h"
#include "tests/fp8/probes.h"

namespace shard8::testing {
namespace {

using fp8::Role;

Floats ScalesAfter(Rank& rank, const fp8::ScaleOptions& options, const Floats& amaxes) {
  Lab lab(rank, Delayed(options));
  Floats scales;
  for (const float amax : amaxes) {
    lab.Record({amax / 2, -amax});
    scales.push_back(lab.Update(rank).next_scale);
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

TEST_CASE("After a spike, the amax is at most max_headroom above the most recent one") {
  OnRanks(1, [](Rank& rank) {
    const Floats amaxes = {0x1p20F, 1, 0, 0x1p12F, 2};
    const float spike = 448 / 0x1p20F;
    ExpectEqual(ScalesAfter(rank, {}, amaxes), {spike, 0.4375, 0.4375, spike, 0.21875});
    ExpectEqual(ScalesAfter(rank, {.max_headroom = 1}, {8, 1}), {56, 224});
    ExpectEqual(ScalesAfter(rank, {.max_headroom = std::nullopt}, amaxes), Floats(5, spike));
    ExpectEqual(ScalesAfter(rank, {}, {3e38F, 1e38F}), Floats(2, 448 / 3e38F));

    Lab loaded(rank, {});
    Must(loaded.scaler().LoadState(rank.stream(), {1, {{"a", {fp8::SlotState{{0x1p20F, 1}}}}}}));
    Expect(StateOf(rank, loaded.Cast({1})).scale == 0.4375);
    ExpectError(fp8::CheckRecipe(Delayed({.max_headroom = -1})), {"max_headroom", "0 to 64"});
  });
}

TEST_CASE("An amax that stays far from its scale's range is reported, with no more collectives") {
  const fp8::Scaling scaling = GENERATE(from_range(kScalings));
  OnRanks(2, [&](Rank& rank) {
    for (const auto& [margin, fit] : {std::pair(-4, fp8::Fit::kSaturated),
                                      {-2, fp8::Fit::kGood},
                                      {8, fp8::Fit::kGood},
                                      {12, fp8::Fit::kStarved}}) {
      fp8::Recipe recipe = RecipeOn(rank.device(), scaling);
      recipe.input.margin = margin;
      Lab lab(rank, recipe);
      const int64_t before = rank.ranks().traffic().all_reduces;
      for (int update = 1; update <= 5; ++update) {
        if (rank.index() == 1) lab.Record(Floats(32, 7));
        Expect(lab.Update(rank).fit == (update < 5 ? fp8::Fit::kGood : fit));
      }
      Expect(rank.ranks().traffic().all_reduces == before + 5);
    }
  });
}

TEST_CASE("A tensor that spikes starve is reported until it recovers") {
  OnRanks(1, [](Rank& rank) {
    Lab lab(rank, Delayed({.history = 3, .max_headroom = std::nullopt}));
    const auto fit_after = [&](const Floats& amaxes) {
      for (const float amax : amaxes) {
        lab.Record({amax});
        lab.Update(rank);
      }
      return lab.Report(Role::kInput).fit;
    };
    Expect(fit_after({1e9, 1, 1, 1e9, 1, 1}) == fp8::Fit::kGood);
    Expect(fit_after({1e9, 1, 1, 1e9, 1, 1}) == fp8::Fit::kStarved);
    Expect(fit_after({1, 1}) == fp8::Fit::kGood);
  });
}

TEST_CASE("Histories too long to pass through the host at once are saved and loaded whole") {
  OnRanks(1, [](Rank& rank) {
    Lab lab(rank, Delayed({.history = fp8::kMaxHistory}));
    fp8::ScalerState state;
    float amax = 0;
    for (const char* product : {"a", "b"}) {
      for (fp8::SlotState& slot : state.products[product]) {
        slot.history.resize(fp8::kMaxHistory - 1);
        for (float& value : slot.history) value = ++amax;
      }
    }
    Must(lab.scaler().LoadState(rank.stream(), state));
    Expect(Must(lab.scaler().SaveState(rank.stream())) == state);
  });
}

TEST_CASE("With no history a tensor takes its own amax, or 1 if the recipe says so") {
  OnRanks(1, [](Rank& rank) {
    const Floats tiny = {1e-12F, -4e-12F};
    Lab own(rank, {});
    ExpectClose(Dequantized(rank, own.Record(tiny, Role::kGradOutput)), tiny, 1e-6);
    ExpectEqual(Dequantized(rank, own.Cast({0, 0})), {0, 0});
    own.Record({7}, Role::kGradOutput);
    own.Update(rank);
    Expect(own.Report(Role::kGradOutput).scale_min == 8192);
    Expect(own.Report(Role::kGradOutput).scale_max == 57344 / 4e-12F);

    Lab one(rank, Delayed({.start_at_one = true}));
    ExpectEqual(Dequantized(rank, one.Cast(tiny, Role::kGradOutput)), {0, 0});
  });
}

TEST_CASE("A tensor keeps its meaning after the scale moves on") {
  OnRanks(1, [](Rank& rank) {
    Lab lab(rank, {});
    const fp8::Tensor early = lab.Record({1, 2});
    lab.Record({1000});
    Expect(lab.Update(rank).next_scale == 0.448F);
    ExpectClose(Dequantized(rank, early), {1, 2}, 1e-7);
  });
}

TEST_CASE("Ranks share amaxes, a layer that all skip stays as it was, and a cast records nothing") {
  OnRanks(3, [](Rank& rank) {
    Lab lab(rank, Delayed({.history = 1}));
    if (rank.index() != 0) lab.Record({rank.index() == 1 ? 4.0F : 2.0F});
    lab.Record({1}, Role::kInput, 1);
    lab.Record({1}, Role::kWeight, 1);
    Expect(lab.Update(rank).next_scale == 112);

    lab.Cast({64}, Role::kInput, 1);
    lab.Record({64}, Role::kWeight, 1);
    lab.Update(rank);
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
      const fp8::SlotReport report = lab.Update(rank);
      Expect(report.next_scale == 224 && std::isfinite(report.amax) == !bad);
      ExpectEqual(rank.Get(lab.scaler().non_finite()), {bad ? 1.0F : 0.0F});
    }
  });
}

TEST_CASE("The forward and backward halves update separately") {
  OnRanks(2, [](Rank& rank) {
    Lab lab(rank, {});
    lab.Record({2});
    lab.Record({7}, Role::kGradOutput);
    Expect(lab.Update(rank, fp8::Direction::kForward).next_scale == 224);
    Expect(lab.Report(Role::kGradOutput).next_scale == 0);
    lab.Record({448});
    Expect(lab.Update(rank, fp8::Direction::kBackward).next_scale == 224);
    Expect(lab.Report(Role::kGradOutput).next_scale == 8192);
    Expect(lab.Update(rank, fp8::Direction::kForward).next_scale == 1);
  });
}

TEST_CASE("A spike under an old scale saturates, and statistics count it over all ranks") {
  OnRanks(2, [](Rank& rank) {
    Lab lab(rank, {}, {.statistics = true});
    lab.Record({0.3F});
    Expect(lab.Update(rank).saturated == 0);
    const Floats values =
        rank.index() == 0 ? Floats{3, 0.3F, 0, 1e-9F} : Floats{1e-9F, 1e-9F, 0, 0};
    const fp8::Tensor tensor = lab.Record(values);
    if (rank.index() == 0) ExpectEqual(rank.Get(tensor.bytes), {448, 448, 0, 0});
    const fp8::SlotReport report = lab.Update(rank);
    Expect(report.amax == 3 && report.saturated == 0.125 && report.underflowed == 0.375);
  });
}

TEST_CASE("A scaler refuses bad recipes, slots and formats") {
  OnRanks(1, [](Rank& rank) {
    ExpectError(fp8::Scaler::Create(rank.stream(), {{"w", Delayed({.history = 0})}}).status(),
                {"history"});
    ExpectError(fp8::Scaler::Create(rank.stream(), {{"w", Delayed({.margin = 33})}}).status(),
                {"margin"});
    Lab lab(rank, {});
    const fp8::Tensor tensor = lab.Cast({1});
    ExpectError(lab.scaler().Record(rank.stream(), {fp8::ProductId(2)}, tensor), {"product 2"});
    ExpectError(
        lab.scaler().Cast(rank.stream(), {.role = Role::kGradOutput}, rank.Put({1}), tensor),
        {"must be e5m2"});
  });
}

}  // namespace
}  // namespace shard8::testing
