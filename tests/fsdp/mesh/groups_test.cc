// Meshes with tensor and expert groups: how they are built, checked and planned.

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/muon.h"
#include "fsdp/plan.h"
#include "pipeline/generators.h"
#include "pipeline/runner.h"
#include "tests/fsdp/toy.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

// The ranks of the world that a group holds, in its order.
Floats Members(Rank& rank, comm::Communicator* group) {
  const View all = rank.New(DType::kF32, group->size());
  Must(rank.Complete(
      group->AllGather(rank.stream(), rank.Put({static_cast<float>(rank.index())}), all)));
  return rank.Get(all);
}

// A dense unit, and an expert on each of two ranks.
std::vector<fsdp::UnitSpec> DenseAndExperts() {
  return {{"dense", {RandomMatrix("a", 32, 48, 1), RandomMatrix("bb", 8, 8)}},
          {.name = "first", .params = {RandomMatrix("ccc", 64, 32, 0)}, .expert_rank = 0},
          {.name = "second", .params = {RandomMatrix("dddd", 32, 16)}, .expert_rank = 1}};
}

TEST_CASE("Tensor groups are neighbours, and experts take shards before replicas", "[cpu]") {
  OnRanks(16, [](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(
        rank.ranks(), {.replicas = 2, .tensor_ranks = 2, .expert_ranks = 2}));
    const comm::Mesh& mesh = groups.mesh();
    const std::vector<Floats> members = {
        Members(rank, mesh.tensor),       Members(rank, mesh.shard),
        Members(rank, mesh.replicate),    Members(rank, mesh.expert),
        Members(rank, mesh.expert_shard), Members(rank, mesh.expert_replicate)};
    Expect(rank.index() != 11 ||
           members ==
               std::vector<Floats>{{10, 11}, {9, 11, 13, 15}, {3, 11}, {9, 11}, {11, 15}, {3, 11}});
  });
}

TEST_CASE("Shapes that do not divide the ranks are refused") {
  OnRanks(4, [](Rank& rank) {
    const auto split = [&](const comm::MeshShape& shape) {
      return comm::MeshGroups::Split(rank.ranks(), shape).status();
    };
    ExpectError(split({.tensor_ranks = 3}), {"4 ranks", "tensor groups of 3"});
    ExpectError(split({.tensor_ranks = 0}), {"tensor groups of 0"});
    ExpectError(split({.tensor_ranks = 2, .expert_ranks = 4}), {"2 ranks", "expert groups of 4"});
    ExpectError(split({.expert_ranks = 0}), {"expert groups of 0"});
  });
}

TEST_CASE("Borrowed groups may lie in another order than those of MeshGroups") {
  const std::vector<fsdp::UnitSpec> units = DenseAndExperts();
  OnRanks(4, [&](Rank& rank) {
    comm::Communicator& world = rank.ranks();
    const auto pairs = Must(world.Split(rank.index() / 2, -rank.index()));
    const auto across = Must(world.Split(rank.index() % 2));
    const auto alone = Must(world.Split(rank.index()));
    const comm::Mesh mesh = {.shard = pairs.get(),
                             .world = &world,
                             .tensor = across.get(),
                             .expert = pairs.get(),
                             .expert_shard = alone.get()};
    const auto shards = Must(fsdp::ShardManager::Create(mesh, units));
    fsdp::Step step = Must(shards->BeginStep({2}));
    for (int unit = 0; unit < std::ssize(units); ++unit) {
      if (!shards->Holds(UnitId(unit))) continue;
      fsdp::Pass pass =
          Must(step.Backward(UnitId(unit), step.microbatch(0), rank.stream(), {.inputs = 0}));
      for (int i = 0; i < std::ssize(units[unit].params); ++i) {
        Must(rank.stream().Copy(pass.param(i), pass.grad(i).view));
        Must(pass.GradReady(i));
      }
    }
    const fsdp::StepResult result = Must(step.Finish(rank.stream()));
    Floats all;
    for (int param = 0; param < 4; ++param) {
      const std::vector<int64_t>& shape = shards->params()[param].spec->shape;
      // Only one of the two microbatches reaches an expert here.
      const Floats expected = Scaled(Random(shape[0] * shape[1], param + 1), param < 2 ? 1 : 0.5F);
      ExpectEqual(GatherWhole(rank, *shards, param, /*gradient=*/true), expected);
      all.insert(all.end(), expected.begin(), expected.end());
    }
    Expect(result.contributions == 2);
    ExpectClose({result.grad_norm * result.grad_norm}, Product(all, all, std::ssize(all)), 1e-5);
  });
}

TEST_CASE("Borrowed groups that do not fit together are refused") {
  OnRanks(4, [](Rank& rank) {
    comm::Communicator& world = rank.ranks();
    const auto pairs = Must(world.Split(rank.index() / 2));
    const auto create = [](const comm::Mesh& mesh) {
      return fsdp::ShardManager::Create(mesh, Stack(1)).status();
    };
    ExpectError(create({.shard = pairs.get(), .tensor = pairs.get()}), {"`world` must hold"});
    ExpectError(create({.shard = &world, .expert = pairs.get()}), {"`expert_shard`"});
    ExpectError(create({.shard = &world, .expert = &world, .expert_shard = pairs.get()}),
                {"make up its `data`"});
    const auto alone = Must(world.Split(rank.index()));
    ExpectError(create({.shard = alone.get(),
                        .pipeline = pairs.get(),
                        .world = &world,
                        .tensor = pairs.get()}),
                {"`stage`"});
    // The sizes fit, but this would shard one unit over the holders of two different parts.
    ExpectError(create({.shard = pairs.get(), .world = &world, .tensor = pairs.get()}),
                {"`tensor`", "a `shard` group must share"});
  });
}

TEST_CASE("A placement that cannot work is refused by name") {
  const auto plan = [](const fsdp::ParamSpec& param, const fsdp::Options& options = {}) {
    return fsdp::PlanShards({{"unit", {param}}}, {.tensor_ranks = 2}, options).status();
  };
  ExpectError(plan(RandomMatrix("odd", 4, 5, 1)),
              {"\"odd\" [4, 5]", "dimension 1", "not be equal"});
  ExpectError(plan(RandomMatrix("w", 4, 4, 2)), {"\"w\"", "no dimension 2"});
  ExpectError(plan(RandomMatrix("w", 4, 4, -1)), {"no dimension -1"});
  fsdp::ParamSpec param = RandomMatrix("w", 128, 48, 1);
  ExpectError(plan(param, {.optimizer_state = fsdp::OptimizerState::k8Bit}),
              {"\"w\"", "runs of 24", "8-bit", "256"});
  ExpectError(plan(param, {.master_dtype = DType::kBF16}), {"\"w\"", "bf16", "multiple of 16"});
  param.dtype = DType::kE4M3;
  ExpectError(plan(param), {"size of 24", "delayed", "multiple of 16"});
  param.tensor_dim = 0;
  Must(plan(param));
  param.later_recipes = {{.scaling = fp8::Scaling::kBlockwise}};
  ExpectError(plan(param), {"size of 64", "blockwise", "multiple of 128"});
  param.partial_gradient = true;
  ExpectError(plan(param), {"no partial_gradient"});
  ExpectError(fsdp::PlanShards(DenseAndExperts(), {}).status(), {"\"second\"", "expert_rank 1"});
  ExpectError(fsdp::PlanShards(DenseAndExperts(), {.shards = 3, .expert_ranks = 2}).status(),
              {"must divide"});
}

TEST_CASE("Ranks that differ on a placement are told so, and reproducible mode is refused") {
  OnRanks(2, [](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), {.tensor_ranks = 2}));
    const fsdp::UnitSpec unit = {"unit", {RandomMatrix("w", 4, 4, rank.index())}};
    ExpectError(fsdp::ShardManager::Create(groups.mesh(), {unit}, {.reproducible = true}).status(),
                {"reproducible", "tensor"});
    ExpectError(fsdp::ShardManager::Create(groups.mesh(), {unit}).status(),
                {"cut along dimension 0", "cut along dimension 1"});
  });
}

TEST_CASE("An expert of other ranks takes no memory and no pass, and Idle is refused") {
  OnRanks(2, [](Rank& rank) {
    const Toy toy(rank, DenseAndExperts(), {}, comm::MeshShape{.expert_ranks = 2});
    const UnitId own(1 + rank.index()), other(2 - rank.index());
    Expect(toy.shards().Holds(own) && !toy.shards().Holds(other) && !toy.shards().Holds(UnitId(3)));
    Expect(toy.shards().params()[3 - rank.index()].weights.empty());
    ExpectError(toy.shards().Evaluate(other, rank.stream()).status(),
                {"is on expert rank", "Holds"});
    Must(toy.shards().Unshard(other));
    Expect(!toy.shards().IsUnsharded(other));
    fsdp::Step step = toy.Begin(1);
    ExpectError(step.Idle(rank.stream()), {"Step::Idle", "experts"});
    // The limit on open passes applies to dense units and to experts apart.
    const fsdp::Pass dense = toy.Forward(step, 0), expert = toy.Forward(step, own.value());
    toy.Finish(step);
  });
}

TEST_CASE("A pipeline with experts refuses an idle round unless its stages join it", "[cpu]") {
  OnRanks(2, [](Rank& rank) {
    const auto groups =
        Must(comm::MeshGroups::Split(rank.ranks(), {.pipeline_ranks = 1, .expert_ranks = 2}));
    const auto runner = Must(pipeline::Runner::Create(
        groups.mesh(), Must(pipeline::Generate("1f1b", 1, 1)), {{DenseAndExperts()}}));
    class Unused : public pipeline::Stage {
      absl::Status Forward(fsdp::Step&, Stream&, const pipeline::Work&) override { return {}; }
      absl::Status Backward(fsdp::Step&, Stream&, const pipeline::Work&) override { return {}; }
    } stage;
    fsdp::Step step = Must(runner->shards().BeginStep({1}));
    absl::Status status = runner->Run(step, rank.stream(), {&stage});
    status.Update(step.Finish(rank.stream()).status());
    ExpectError(status, {"with experts", "2 global_microbatches", "joins_idle_rounds"});
  });
}

TEST_CASE("Stages must place a tied unit alike") {
  const auto tied = [](int dim, int expert_rank) {
    return fsdp::UnitSpec{.name = "tied",
                          .params = {RandomMatrix("w", 4, 4, dim)},
                          .tied = true,
                          .expert_rank = expert_rank};
  };
  const auto place = [&](const fsdp::UnitSpec& last) {
    const std::vector<pipeline::StageSpec> stages = {{.units = {tied(0, 0)}, .output_count = 1},
                                                     {.units = {last}}};
    return pipeline::Placement::Create(Must(pipeline::Generate("1f1b", 2, 2)), stages,
                                       comm::Rank(0))
        .status();
  };
  Must(place(tied(0, 0)));
  ExpectError(place(tied(1, 0)), {"\"tied\"", "placed alike"});
  ExpectError(place(tied(0, 1)), {"placed alike"});
  OnRanks(2, [&](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(rank.ranks(), {.pipeline_ranks = 2}));
    const fsdp::Options options = {.shared_units = {{UnitId(0), groups.mesh().pipeline}}};
    ExpectError(
        fsdp::ShardManager::Create(groups.mesh(), {tied(rank.index(), 0)}, options).status(),
        {"shared unit", "dimension 0", "dimension 1"});
  });
}

TEST_CASE("A pipeline with experts reshards between actions only where that saves memory") {
  const auto plan = [](std::string_view name, int64_t embedding_rows, bool every_microbatch) {
    const pipeline::Schedule schedule = Must(pipeline::Generate(name, 2, 4));
    std::vector<pipeline::StageSpec> stages(
        Must(pipeline::Validate(schedule)).rank_of_stage.size(),
        {.output_count = 1, .reduce_every_microbatch = every_microbatch});
    int units = 0;
    const auto add = [&](pipeline::StageSpec& stage, int64_t rows, std::optional<int> expert_rank) {
      const std::string own = absl::StrCat("u", units++);
      stage.units.push_back(
          {.name = own, .params = {Vector(own, rows * 256)}, .expert_rank = expert_rank});
    };
    add(stages[0], embedding_rows, std::nullopt);
    for (pipeline::StageSpec& stage : stages) {
      for (int i = 0; i < 4 * 5; ++i) {
        add(stage, 4, i % 5 == 0 ? std::nullopt : std::optional(i % 5 - 1));
      }
    }
    const auto placement = Must(pipeline::Placement::Create(schedule, stages, comm::Rank(0)));
    return Must(placement.PlanShards({.shards = 8, .global_microbatches = 32, .expert_ranks = 4}));
  };
  constexpr auto kGathered = static_cast<int>(Purpose::kGatheredWeights);
  for (const std::string_view name : {"1f1b", "interleaved"}) {
    CAPTURE(name);
    CHECK(plan(name, 4, true).memory_bytes[kGathered] <
          plan(name, 4, false).memory_bytes[kGathered] * 2 / 3);
    CHECK(plan(name, 64, true).memory_bytes[kGathered] ==
          plan(name, 64, false).memory_bytes[kGathered]);
    CHECK(plan(name, 64, true).gather_bytes == plan(name, 64, false).gather_bytes);
  }
}

TEST_CASE("A dense pass prefetches the next expert") {
  OnRanks(4, [](Rank& rank) {
    const Toy toy(rank, DenseAndExperts(), {}, comm::MeshShape{.expert_ranks = 2});
    const fsdp::Pass dense = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
    Expect(toy.mesh().expert_shard->traffic().all_gathers == 1);
    const fsdp::Pass expert =
        Must(toy.shards().Evaluate(UnitId(1 + rank.index() % 2), rank.stream()));
    Expect(toy.mesh().expert_shard->traffic().all_gathers == 1);
  });
}

TEST_CASE("What is planned for tensor and expert groups is what is allocated", "[cpu]") {
  const int replicas = GENERATE(1, 2, 4);
  const fsdp::Options options =
      GENERATE(fsdp::Options(),
               fsdp::Options{.reduce = fsdp::Reduce::kOncePerStep, .accumulate_in_place = true});
  std::vector<fsdp::UnitSpec> units = DenseAndExperts();
  units[0].params[0].shape = {16, 96};
  units[0].params[0].dtype = units[1].params[0].dtype = DType::kE4M3;
  OnRanks(8, [&](Rank& rank) {
    const auto groups = Must(comm::MeshGroups::Split(
        rank.ranks(), {.replicas = replicas, .tensor_ranks = 2, .expert_ranks = 2}));
    const auto shards = Must(fsdp::ShardManager::Create(groups.mesh(), units, options));
    const auto optimizer = Must(fsdp::Muon::Create(*shards, {.matrix_groups = {0}}));
    Must(Must(shards->BeginStep({4})).Finish(rank.stream()));
    const fsdp::Plan plan = Must(fsdp::PlanShards(units,
                                                  {.shards = 4 / replicas,
                                                   .replicas = replicas,
                                                   .muon_groups = {0},
                                                   .tensor_ranks = 2,
                                                   .expert_ranks = 2,
                                                   .expert_rank = groups.mesh().expert_rank()},
                                                  options));
    Expect(plan.memory_bytes == rank.device().memory_stats().bytes_by_purpose);
  });
}

}  // namespace
}  // namespace shard8::testing
