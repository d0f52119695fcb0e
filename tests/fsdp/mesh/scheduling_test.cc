// A divisor that is known late, and parameters that are frozen between steps.

#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/adamw.h"
#include "tests/fsdp/toy.h"

namespace shard8::testing {
namespace {

TEST_CASE("A late divisor costs no collective, and the norm and clipping follow it") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1, 4));
    // With no momentum, the update is g / (|g| + epsilon).
    const auto optimizer = Must(
        fsdp::AdamW::Create(toy.shards(), {.beta1 = 0, .beta2 = 0, .epsilon = 1, .clip_norm = 5}));
    const int64_t before = rank.ranks().traffic().all_reduces;
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 30);
    Must(step.AddToDivisor(rank.index() == 0 ? 7 : 0));
    if (rank.index() == 1) {
      const View term = rank.Put({11.5});
      for (int i = 0; i < 2; ++i) Must(step.AddToDivisor(rank.stream(), term));
    }
    ExpectError(step.AddToDivisor(rank.stream(), rank.Put({1, 2})), {"one fp32 value"});
    const fsdp::StepResult result = toy.Finish(step);
    Expect(result.divisor == 30 && rank.ranks().traffic().all_reduces == before + 1);
    ExpectClose({result.grad_norm}, {4}, 1e-6);
    ExpectClose(toy.Gradient(0), Floats(4, 2), 1e-6);
    Must(optimizer->Step(rank.stream(), 3));
    ExpectClose(toy.Weights(0), {-1, 0, 1, 2}, 1e-6);
    ExpectError(step.AddToDivisor(1), {"already finished"});

    fsdp::Step next = toy.Begin();
    toy.RunRound(next, 0, 30);
    Expect(toy.Finish(next).divisor == 2);
  });
}

TEST_CASE("A late divisor that is not a positive number skips the step") {
  const float term = GENERATE(0.0F, -3.0F, NAN, INFINITY);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(1));
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 1);
    if (rank.index() == 1) Must(step.AddToDivisor(term));
    Expect(!toy.Finish(step).finite);
  });
}

TEST_CASE("The ranks of a tensor group must agree on the divisor and on its terms") {
  const bool in_terms = GENERATE(false, true);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(1), {}, comm::MeshShape{.tensor_ranks = 2});
    const auto own = static_cast<float>(1 + rank.index());
    fsdp::Step step = toy.Begin(1, in_terms ? 1 : own);
    toy.RunRound(step, 0, 1);
    if (in_terms) Must(step.AddToDivisor(own));
    ExpectError(step.Finish(rank.stream()).status(), {"different divisors"});
  });
}

TEST_CASE("Reproducible mode refuses a term whose sum would depend on the ranks") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.reproducible = true});
    fsdp::Step step = toy.Begin();
    ExpectError(step.AddToDivisor(0.1F), {"whole numbers"});
    Must(step.AddToDivisor(3));
    Expect(toy.Finish(step).divisor == 3);
  });
}

TEST_CASE("A microbatch that only ran experts for other ranks does not count in the divisor") {
  std::vector<fsdp::UnitSpec> units = Stack(3);
  units[1].expert_rank = 0;
  units[2].expert_rank = 1;
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, units, {.reduce = fsdp::Reduce::kOnRequest},
                  comm::MeshShape{.expert_ranks = 2});
    Must(toy.shards().Unshard(UnitId(0)));
    fsdp::Step step = toy.Begin();
    Must(toy.Forward(step, 0).Close());
    for (const int unit : {1 + rank.index(), 0}) {
      if (unit == 0 && rank.index() == 1) continue;
      fsdp::Pass pass = toy.Backward(step, unit, 0, {.inputs = 0});
      toy.Produce(pass, 0, 6);
    }
    Expect(toy.Finish(step).divisor == 1);
    ExpectEqual(GatherWhole(rank, toy.shards(), 2, /*gradient=*/true), Floats(3, 6));
  });
}

std::vector<fsdp::UnitSpec> PartlyFreezable() {
  std::vector<fsdp::UnitSpec> units = {
      {"mixed", {Vector("a", 256), Vector("b", 1024), Vector("c", 256)}},
      {"plain", {Vector("d", 2048), Vector("e", 2048)}}};
  units[0].params[1].freezable = true;
  return units;
}

TEST_CASE("A frozen parameter is neither reduced nor updated, and then trains on") {
  const auto reduce = GENERATE(fsdp::Reduce::kEveryMicrobatch, fsdp::Reduce::kOncePerStep,
                               fsdp::Reduce::kOnRequest);
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, PartlyFreezable(), {.reduce = reduce}, /*replicas=*/2);
    const auto optimizer =
        Must(fsdp::AdamW::Create(toy.shards(), {.groups = {{.weight_decay = 0.5}}}));
    const auto reduced_elements = [&] {
      int64_t count = 0;
      for (const comm::Operation& operation : rank.ranks().RecentOperations()) {
        if (absl::StrContains(operation.name, "reduce") &&
            std::set<std::string>{"mixed", "b", "plain"}.contains(operation.label)) {
          count += operation.count;
        }
      }
      return count;
    };
    // Returns how many elements went into the reductions of a step.
    const auto train = [&](const std::vector<int>& frozen, float norm) {
      Must(toy.shards().SetFrozen(frozen));
      const int64_t before = reduced_elements();
      const fsdp::StepResult result = toy.RunStep(
          [&](int param) { return Floats(toy.shards().params()[param].spec->shape[0], 1); });
      ExpectClose({result.grad_norm}, {norm}, 1e-6);
      Must(optimizer->Step(rank.stream(), 0.1));
      return reduced_elements() - before;
    };
    // A whole gradient goes to the shards, and a shard to the other replica.
    Expect(train({}, std::sqrt(5632.0F)) == 5632 * 3 / 2);
    const Floats b = toy.Weights(1), d = toy.Weights(3);
    Expect(train({1, 3, 4}, std::sqrt(512.0F)) == 512 * 3 / 2);
    Expect(toy.Weights(1) == b && toy.Weights(3) == d && toy.Gradient(1) == Floats(1024));
    Expect(train({3, 4}, std::sqrt(1536.0F)) == 1536 * 3 / 2);
    ExpectClose({toy.Weights(1)[0]}, {b[0] * 0.95F - 0.1F}, 1e-6);
  });
}

TEST_CASE("Freezing says what it cannot do, and then changes nothing") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, PartlyFreezable());
    fsdp::ShardManager& shards = toy.shards();
    Must(shards.SetFrozen({1}));
    ExpectError(shards.SetFrozen({0}), {"\"a\"", "\"c\"", "freezable"});
    ExpectError(shards.SetFrozen({rank.index() == 0 ? 1 : 5}), {"no parameter 5"});
    ExpectError(shards.SetFrozen(std::vector<int>(rank.index(), 1)), {"\"b\"", "not frozen"});
    fsdp::Step step = toy.Begin();
    ExpectError(shards.SetFrozen({}), {"during a step"});
    fsdp::Pass pass = toy.Backward(step, 0, 0, {.inputs = 0});
    Expect(pass.grad(1).view.empty());
    ExpectError(pass.GradReady(1), {"b, which is frozen"});
    for (const int param : {0, 2}) toy.Produce(pass, param, 1);
    Expect(toy.Finish(step).used == std::vector{true, false, true, false, false});
  });
}

TEST_CASE("Gradient norms need a view with an element for each parameter") {
  OnRanks(1, [](Rank& rank) {
    const Toy toy(rank, Stack(2));
    ExpectError(Must(toy.shards().Read(rank.stream())).GradientNorms(rank.Put({0})),
                {"2 fp32 values, not 1"});
  });
}

}  // namespace
}  // namespace shard8::testing
