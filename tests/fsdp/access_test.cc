#include <cmath>
#include <numeric>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/adamw.h"
#include "fsdp/plan.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"

namespace shard8::testing {
namespace {

// Shards cut the second and the third parameter, and some ranks own nothing of each.
std::vector<fsdp::UnitSpec> UnevenUnits() {
  return {{"u0", {Vector("a", 3), Vector("b", 150)}}, {"u1", {Vector("frozen", 70, false)}}};
}

TEST_CASE("A whole weight or gradient is gathered to one rank or to all, and scattered back") {
  const auto [ranks, replicas] = GENERATE(std::pair(1, 1), std::pair(3, 1), std::pair(4, 2));
  const bool rooted = GENERATE(false, true);
  OnRanks(ranks, [&](Rank& rank) {
    const Toy toy(rank, UnevenUnits(), {}, replicas);
    fsdp::Step step = toy.Begin();
    toy.RunRound(step, 0, 6);
    toy.Finish(step);
    const auto root = rooted ? std::optional(comm::Rank(ranks - 1)) : std::nullopt;
    const bool has_whole = !rooted || rank.index() == ranks - 1;
    const auto gathers = [&](fsdp::ShardReader& reader, const fsdp::WholeParam& what,
                             const Floats& expected) {
      const View whole = has_whole ? rank.New(DType::kF32, std::ssize(expected)) : View{};
      const int64_t allocations = rank.device().memory_stats().allocations;
      Must(reader.Gather(what, whole));
      Expect(rank.device().memory_stats().allocations == allocations);
      if (has_whole) ExpectEqual(rank.Get(whole), expected);
    };
    const Floats counting = Counting(150);
    fsdp::ShardReader reader = Must(toy.shards().Read(rank.stream()));
    gathers(reader, {.param = 0, .root = root}, Counting(3));
    gathers(reader, {.param = 1, .root = root}, counting);
    gathers(reader, {.param = 2, .root = root}, Counting(70));
    gathers(reader, {.param = 1, .gradient = true, .root = root}, Floats(150, 6));
    gathers(reader, {.param = 1, .root = root, .offset = 60, .count = 9},
            {&counting[60], &counting[69]});
    Must(reader.Close());

    const auto given = [&](const Floats& values) { return has_whole ? rank.Put(values) : View{}; };
    fsdp::ShardWriter writer = Must(toy.shards().Write(rank.stream()));
    Must(writer.Scatter({.param = 1, .root = root, .offset = 50}, given(Counting(100))));
    Must(writer.Scatter({.param = 1, .gradient = true, .root = root}, given(counting)));
    Must(writer.Scatter({.param = 2, .root = root}, given(Floats(70, -1))));
    Must(writer.Close());
    Floats expected = counting;
    std::iota(expected.begin() + 50, expected.end(), 1.0F);
    ExpectEqual(toy.Weights(0), Counting(3));
    ExpectEqual(toy.Weights(1), expected);
    ExpectEqual(toy.Gradient(1), counting);
    const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(1), rank.stream()));
    ExpectEqual(rank.Get(pass.param(0)), Floats(70, -1));
  });
}

TEST_CASE("A wrong gather or scatter is named, and no rank waits for the one that made it") {
  const auto [what, count, problem] = GENERATE(table<fsdp::WholeParam, int, std::string>(
      {{{.param = 3}, 3, "there is no parameter 3"},
       {{.param = 1}, 149, "\"b\": the view must hold 150 fp32 values, not 149"},
       {{.root = comm::Rank(2)}, 3, "there is no rank 2"},
       {{.offset = 2, .count = 2}, 2, "not within its 3 elements"},
       {{.offset = -1}, 4, "not within its 3 elements"},
       {{.param = 2, .gradient = true}, 70, "it is frozen"},
       {{.param = 2}, 70, "only ShardManager::Write can change it"}}));
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, UnevenUnits());
    fsdp::ShardWriter writer = Must(toy.shards().WriteTrainable(rank.stream()));
    // The other rank has finished setting up.
    if (rank.index() == 0) {
      Must(rank.Complete(
          rank.ranks().Receive(rank.stream(), rank.New(DType::kF32, 1), comm::Rank(1))));
      ExpectError(writer.Scatter(what, rank.New(DType::kF32, count)), {problem});
    } else {
      rank.Complete(rank.ranks().Send(rank.stream(), rank.Put({0}), comm::Rank(0))).IgnoreError();
      rank.AwaitFailure();
    }
    writer.Close().IgnoreError();
    ExpectError(writer.Gather({}, {}), {"closed"});
  });
}

// A frozen and a trainable unit that both stay gathered, each with one FP8 weight.
std::vector<fsdp::UnitSpec> KeptFp8Units(const fp8::Recipe& recipe) {
  std::vector<fsdp::UnitSpec> units = Stack(2);
  for (fsdp::UnitSpec& unit : units) {
    unit.reshard_after_forward = unit.reshard_after_backward = false;
    unit.params[0].shape = {16, 16};
    unit.params[0].dtype = DType::kE4M3;
    unit.params[0].recipe = recipe;
  }
  units[0].params[0].trainable = false;
  return units;
}

// Returns the frozen weight's scale in the step.
float TrainKept(Rank& rank, const Toy& toy, fsdp::AdamW& optimizer) {
  fsdp::Step step = toy.Begin();
  const fsdp::Fp8Weight weight = toy.Forward(step, 0).fp8_weight(0);
  Must(weight.scaler->Record(rank.stream(), {weight.product, fp8::Role::kInput}, weight.tensor));
  toy.RunRound(step, 0, 1);
  const float scale = toy.Finish(step).fp8[2].scale_max;
  Must(optimizer.Step(rank.stream(), 0.5));
  return scale;
}

TEST_CASE("Frozen weights are cast and gathered once, and reading makes no copy stale") {
  const auto scaling = GENERATE(fp8::Scaling::kDelayed, fp8::Scaling::kCurrent);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, KeptFp8Units({.scaling = scaling}));
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    const int64_t& gathers = rank.ranks().traffic().all_gathers;
    Expect(TrainKept(rank, toy, *optimizer) == 448.0F / 256 && gathers == 2);
    // Behind the manager's back, so that another cast would show.
    Must(rank.ranks().Await(rank.stream()));
    const View frozen = toy.shards().params()[0].weights;
    rank.Set(frozen, Floats(frozen.count, 1024));
    Expect(TrainKept(rank, toy, *optimizer) == 448.0F / 256 && gathers == 3);

    Must(toy.shards().Evaluate(UnitId(1), rank.stream()));
    Must(toy.shards().Read(rank.stream()));
    Expect(toy.shards().IsUnsharded(UnitId(0)) && toy.shards().IsUnsharded(UnitId(1)));
    Must(toy.shards().Write(rank.stream()));
    Expect(!toy.shards().IsUnsharded(UnitId(0)) && !toy.shards().IsUnsharded(UnitId(1)));
  });
}

TEST_CASE("A frozen weight is cast again when its scale moves") {
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, KeptFp8Units({.weight = {.start_at_one = true}}));
    const auto optimizer = Must(fsdp::AdamW::Create(toy.shards()));
    for (const float scale : {1.0F, 448.0F / 256, 448.0F / 256}) {
      Expect(TrainKept(rank, toy, *optimizer) == scale);
    }
    Expect(rank.ranks().traffic().all_gathers == 5);
  });
}

TEST_CASE("A rank shares any number of units with other stages, and each counts once in the norm") {
  OnRanks(2, [](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), {.pipeline_ranks = 2}));
    const std::vector<fsdp::UnitSpec> units = Stack(40, 1);
    fsdp::Options options;
    for (int unit = 0; unit < 40; unit += 2) {
      options.shared_units.push_back({UnitId(unit), groups.mesh().pipeline});
    }
    const auto shards = Must(fsdp::ShardManager::Create(groups.mesh(), units, options));
    fsdp::Step step = Must(shards->BeginStep({}));
    for (int unit = 39; unit >= 0; --unit) {
      fsdp::Pass pass = Must(step.Backward(UnitId(unit), MicrobatchId(0), rank.stream()));
      rank.Set(pass.grad(0).view, {unit % 2 == 0 ? 1.5F : 1.0F});
      Must(pass.GradReady(0));
      Must(pass.InputGradReady(0));
    }
    // 20 shared gradients of 3, and 20 of 1 on each rank.
    ExpectClose({Must(step.Finish(rank.stream())).grad_norm}, {std::sqrt(220.0F)}, 1e-7);
  });
}

TEST_CASE("PlanShards gives the bytes that a manager and AdamW allocate, under each option") {
  const auto options = GENERATE(values<fsdp::Options>(
      {{.prefetch_depth = 0},
       {.max_open_passes = 2, .max_held_units = 1, .reduce_dtype = DType::kBF16},
       {.reduce = fsdp::Reduce::kOncePerStep, .accumulate_dtype = DType::kBF16},
       {.reproducible = true}}));
  std::vector<fsdp::UnitSpec> units = Stack(5, 1000);
  units[0].reshard_after_forward = false;
  units[1].params.push_back(Vector("small", 300));
  units[1].params.back().dtype = DType::kBF16;
  units[2].params[0].dtype = DType::kBF16;
  units[2].params.push_back(Vector("large", 2000));
  units[3].params[0].trainable = false;
  const fsdp::Plan plan =
      Must(fsdp::PlanShards(units, {.shards = 3, .mpi = back_end::IsMpi()}, options));
  OnRanks(3, [&](Rank& rank) {
    const auto shards = Must(fsdp::ShardManager::Create({&rank.ranks()}, units, options));
    const auto optimizer = Must(fsdp::AdamW::Create(*shards));
    Expect(rank.device().memory_stats().bytes_by_purpose == plan.memory_bytes);
    Must(rank.stream().Scratch(DType::kU8, 1 << 15));
    const int64_t allocations = rank.device().memory_stats().allocations;
    fsdp::Step step = Must(shards->BeginStep({3}));
    Must(step.Idle(rank.stream()));
    Must(step.Finish(rank.stream()));
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

}  // namespace
}  // namespace shard8::testing
