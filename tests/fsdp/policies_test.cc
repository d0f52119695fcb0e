#include <cmath>
#include <tuple>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/adamw.h"
#include "fsdp/plan.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"

namespace shard8::testing {
namespace {

using fsdp::Reduce;

TEST_CASE("Each policy makes exactly its number of gathers and reductions") {
  // For each unit, in a step of three rounds.
  const auto [after_forward, after_backward, gathers] =
      GENERATE(std::tuple(true, true, 6), std::tuple(false, true, 3), std::tuple(true, false, 4),
               std::tuple(false, false, 1));
  const auto [reduce, reductions] =
      GENERATE(std::pair(Reduce::kEveryMicrobatch, 3), std::pair(Reduce::kOncePerStep, 1));
  const int depth = GENERATE(0, 2);
  OnRanks(4, [&](Rank& rank) {
    std::vector<fsdp::UnitSpec> units = Stack(4);
    for (fsdp::UnitSpec& unit : units) {
      unit.reshard_after_forward = after_forward;
      unit.reshard_after_backward = after_backward;
    }
    const fsdp::Options options = {.prefetch_depth = depth, .reduce = reduce};
    const Toy toy(rank, units, options, /*replicas=*/2);
    fsdp::Step step = toy.Begin(12);
    for (int round = 0; round < 3; ++round) toy.RunRound(step, round, 1);
    toy.Finish(step);
    const comm::Traffic& within = toy.mesh().shard->traffic();
    const comm::Traffic& across = toy.mesh().replicate->traffic();
    Expect(within.all_gathers == 4 * gathers && within.reduce_scatters == 4 * reductions);
    Expect(across.all_reduces == 4 && rank.ranks().traffic().all_reduces == 1);

    const fsdp::Plan plan = Must(fsdp::PlanShards(units, {2, 2, 12}, options));
    Expect(within.bytes_sent == plan.gather_bytes + plan.reduce_bytes);
    Expect(across.bytes_sent == plan.replica_bytes);
  });
}

TEST_CASE("A given divisor gives the same gradients and norm on every mesh") {
  const int replicas = GENERATE(1, 2, 4);
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, Stack(1, 100), {}, replicas);
    fsdp::Step step = toy.Begin(4, 300);
    toy.RunRound(step, 0, static_cast<float>(300 * (rank.index() + 1)));
    Expect(toy.Finish(step).grad_norm == 100);
    ExpectEqual(toy.Gradient(0), Floats(100, 10));
  });
}

TEST_CASE("With a split backward, nothing is resharded or reduced before the weight gradients") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.max_open_passes = 2});
    const comm::Traffic& traffic = rank.ranks().traffic();
    fsdp::Step step = toy.Begin(4);
    std::vector<fsdp::Pass> passes;
    for (int round = 0; round < 2; ++round) {
      Must(passes.emplace_back(toy.Backward(step, 0, round)).InputGradReady(0));
    }
    for (int round = 0; round < 2; ++round) {
      Expect(toy.shards().IsUnsharded(UnitId(0)) && traffic.reduce_scatters == round);
      ExpectEqual(rank.Get(passes[round].param(0)), {1, 2, 3});
      toy.Produce(passes[round], 0, round == 0 ? 2 : 6);
      Must(passes[round].Close());
    }
    Expect(!toy.shards().IsUnsharded(UnitId(0)) && traffic.all_gathers == 1);
    toy.Finish(step);
    ExpectEqual(toy.Gradient(0), {4, 4, 4});
  });
}

TEST_CASE("Paused passes hold the weights, but no gradient buffer and no place among the open") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.allow_unused = true});
    fsdp::Step step = toy.Begin(6);
    std::vector<fsdp::Pass> passes;
    for (int round = 0; round < 3; ++round) {
      fsdp::Pass& pass = passes.emplace_back(toy.Backward(step, 0, round, {.paused = true}));
      Expect(pass.grad(0).view.empty());
      ExpectError(pass.GradReady(0), {"paused", "resume it first"});
      Must(pass.InputGradReady(0));
    }
    Must(passes[0].Resume());
    ExpectError(passes[0].Resume(), {"only a paused pass"});
    ExpectError(passes[1].Resume(), {"max_open_passes"});
    for (const int round : {0, 1}) {
      if (round == 1) Must(passes[round].Resume());
      ExpectEqual(rank.Get(passes[round].param(0)), {1, 2, 3});
      toy.Produce(passes[round], 0, 6);
      Must(passes[round].Close());
    }
    Must(passes[2].Close());  // Never resumed, so it adds zeros.
    toy.Finish(step);
    ExpectEqual(toy.Gradient(0), {4, 4, 4});
  });
}

TEST_CASE("On request, a unit is reduced once, whichever passes each rank ran") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.prefetch_depth = 0, .reduce = Reduce::kOnRequest});
    fsdp::Step step = toy.Begin(4, 1);
    Must(toy.shards().Unshard(UnitId(0)));
    for (int round = 0; round < 2 * rank.index(); ++round) toy.RunRound(step, round, 5);
    Expect(rank.ranks().traffic().reduce_scatters == 0);
    Must(step.ReduceGradients(UnitId(0)));
    toy.Finish(step);
    Expect(rank.ranks().traffic().reduce_scatters == 1);
    ExpectEqual(toy.Gradient(0), {10, 10, 10});
  });
}

TEST_CASE("On request, a unit that stays held needs no gather in a pass after a write") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1), {.reduce = Reduce::kOnRequest});
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    Must(toy.shards().Unshard(UnitId(0)));
    for (int n = 0; n < 2; ++n) {
      fsdp::Step step = toy.Begin(1);
      if (rank.index() == 0) toy.RunRound(step, 0, 5);
      toy.Finish(step);
      Must(optimizer->Step(rank.stream(), 1));
    }
    if (rank.index() == 1) {
      ExpectClose(rank.Get(Must(toy.shards().Evaluate(UnitId(0), rank.stream())).param(0)),
                  {-1, 0, 1}, 1e-6);
    }
    Expect(rank.ranks().traffic().all_gathers == 3);
  });
}

TEST_CASE("On request, a pass on a held unit does not prefetch its neighbour") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(2), {.prefetch_depth = 1, .reduce = Reduce::kOnRequest});
    fsdp::Step step = toy.Begin(1);
    Must(toy.shards().Unshard(UnitId(1)));
    if (rank.index() == 0) {
      fsdp::Pass pass = toy.Backward(step, 1);
      toy.Produce(pass, 0, 5);
      Must(pass.InputGradReady(0));
    }
    toy.Finish(step);
    Expect(rank.ranks().traffic().all_gathers == 1);
    ExpectEqual(toy.Gradient(1), {5, 5, 5});
  });
}

TEST_CASE("Clipping gathers nothing, even when one rank owns every trainable element") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1, 4));
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards(), {.clip_norm = 1}));
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 3);
    const int64_t gathers = rank.ranks().traffic().all_gathers;
    Expect(toy.Finish(step).grad_norm == 6);
    Must(optimizer->Step(rank.stream(), 1));
    Expect(rank.ranks().traffic().all_gathers == gathers);
    ExpectClose(toy.Weights(0), {0, 1, 2, 3}, 1e-6);
  });
}

TEST_CASE("Narrow wire and accumulation types round where they say") {
  const auto [options, expected] = GENERATE(
      std::pair(fsdp::Options{}, 515.0F),
      std::pair(fsdp::Options{.reduce_dtype = DType::kF16}, 515.0F),
      std::pair(fsdp::Options{.reduce_dtype = DType::kBF16}, 513.0F),
      std::pair(fsdp::Options{.reduce = Reduce::kOncePerStep, .accumulate_dtype = DType::kBF16},
                513.0F));
  OnRanks(1, [&](Rank& rank) {
    const Toy toy(rank, Stack(1, 1), options);
    fsdp::Step step = toy.Begin(3, 1);
    for (int round = 0; round < 3; ++round) toy.RunRound(step, round, round < 2 ? 257 : 1);
    toy.Finish(step);
    ExpectEqual(toy.Gradient(0), {expected});
  });
}

TEST_CASE("Reproducible mode refuses what would regroup its sum") {
  OnRanks(1, [](Rank& rank) {
    const auto refused = [&](fsdp::Options options, std::string_view name) {
      options.reproducible = true;
      ExpectError(fsdp::ShardManager::Create({&rank.ranks()}, Stack(1), options).status(), {name});
    };
    refused({.reduce = Reduce::kOncePerStep}, "refuses reduction once per step");
    refused({.reduce_dtype = DType::kBF16}, "refuses a compressed reduce_dtype");
    refused({.accumulate_dtype = DType::kF16}, "would overflow fp16");
    refused({.reduce_hook = fsdp::DivideAndSum}, "refuses a reduce_hook");

    const Toy toy(rank, Stack(1), {.allow_unused = true, .reproducible = true});
    fsdp::Step step = toy.Begin(2);
    Must(toy.Backward(step, 0, 1).Close());
    ExpectError(toy.Backward(step, 0, 0).Close(), {"order of their microbatches"});
  });
}

TEST_CASE("The exact norm spans FP32's range, and sees what is not finite") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, Stack(1, 100), {.reproducible = true});
    for (const float value : {0.0F, 0x1p-70F, 3.0F, 0x1p60F, NAN}) {
      fsdp::Step step = toy.Begin();
      toy.RunRound(step, 0, value);
      const fsdp::StepResult result = toy.Finish(step);
      Expect(std::isnan(value) ? !result.finite : result.grad_norm == 10 * value);
    }
  });
}

}  // namespace
}  // namespace shard8::testing
