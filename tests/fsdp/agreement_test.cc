// Ranks that differ in their model, or in what they issue.

#include <vector>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"

namespace shard8::testing {
namespace {

TEST_CASE("Ranks with different models or options hear of the first difference") {
  const int difference = GENERATE(0, 1, 2, 3);
  OnRanks(2, [&](Rank& rank) {
    const int own = rank.index() == 1 ? difference : -1;
    std::vector<fsdp::UnitSpec> units = Stack(own == 0 ? 3 : 2);
    if (own == 1) units[1].params[0].shape = {1, 3};
    if (own == 2) units[0].reshard_after_forward = false;
    const std::vector<std::string_view> messages = {
        "the number of units: rank 0 has 2, but rank 1 has 3",
        R"(parameter 0 of unit 1: rank 0 has "w1" [3] fp32 in group 0, but rank 1 has "w1" [1, 3])",
        "rank 1 has \"u0\" with 1 parameters and 1 inputs, kept after forward",
        "prefetch_depth: rank 0 has 1, but rank 1 has 2"};
    ExpectError(
        fsdp::ShardManager::Create({&rank.ranks()}, units, {.prefetch_depth = own < 0 ? 1 : 2})
            .status(),
        {messages[difference]});
  });
}

TEST_CASE("A model that only one rank refuses is an error on all, and the ranks stay usable") {
  OnRanks(2, [](Rank& rank) {
    const fsdp::Options options = {.prefetch_depth = rank.index() == 1 ? -1 : 1};
    ExpectError(fsdp::ShardManager::Create({&rank.ranks()}, Stack(2), options).status(),
                {"prefetch_depth"});
    Must(fsdp::ShardManager::Create({&rank.ranks()}, Stack(2)));
  });
}

TEST_CASE("The recipe of a weight that is not FP8 is the default one") {
  CHECK(fsdp::Fp8Weight().recipe() == fp8::Recipe());
}

TEST_CASE("A manager's mesh serves another, but no other `world` does without a pipeline") {
  const int replicas = GENERATE(1, 2);
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(2), {}, replicas);
    comm::Mesh mesh = toy.shards().mesh();
    const auto second = Must(fsdp::ShardManager::Create(mesh, Stack(1)));
    fsdp::Step step = Must(second->BeginStep({.global_microbatches = 2}));
    Must(step.Finish(rank.stream()));

    const auto other = Must(rank.ranks().Split(0));
    mesh.world = other.get();
    ExpectError(fsdp::ShardManager::Create(mesh, Stack(1)).status(), {"must be its `data`"});
  });
}

TEST_CASE("Ranks that gather different units of one size get an error that names both") {
  OnRanks(2,
          [](Rank& rank) {
            const Toy toy(rank, Stack(2), {.prefetch_depth = 0});
            ExpectError(toy.shards().Evaluate(UnitId(rank.index()), rank.stream()).status(),
                        {"rank 0 issued all-gather of 64 fp32 for \"u0\"",
                         "rank 1 issued all-gather of 64 fp32 for \"u1\""});
          },
          {.timeout = kLongTimeout, .check_collectives = !back_end::ComparesCalls(2)});
}

TEST_CASE("A rank that forgets its idle round is told so") {
  OnRanks(2,
          [](Rank& rank) {
            const Toy toy(rank, Stack(1));
            fsdp::Step step = Must(toy.shards().BeginStep({.global_microbatches = 1}));
            Expect(step.has_idle_round() == (rank.index() == 1));
            ExpectError(step.has_idle_round()
                            ? step.Finish(rank.stream()).status()
                            : step.Forward(UnitId(0), step.microbatch(0), rank.stream()).status(),
                        {"ranks disagree", "must call Step::Idle"});
          },
          {.timeout = kLongTimeout, .check_collectives = true});
}

TEST_CASE("A rank whose peers leave the declared order is told that Idle follows it") {
  OnRanks(2,
          [](Rank& rank) {
            const Toy toy(rank, Stack(2), {.prefetch_depth = 0});
            fsdp::Step step = toy.Begin(1);
            const absl::Status status =
                step.has_idle_round()
                    ? step.Idle(rank.stream())
                    : step.Forward(UnitId(1), step.microbatch(0), rank.stream()).status();
            ExpectError(status, {"ranks disagree", "Step::Idle", "follows the declared order"});
            Expect(!step.has_idle_round() || !absl::StrContains(status.message(), "must call"));
          },
          {.timeout = kLongTimeout, .check_collectives = true});
}

// Rank 3 strays. With replicas, ranks 0 and 1 share no collective of it that differs.
TEST_CASE("A mismatch that moves data without complaint ends the step on every rank") {
  const int replicas = GENERATE(1, 2);
  OnRanks(4, [&](Rank& rank) {
    const Toy toy(rank, Stack(2), {.prefetch_depth = 0}, replicas);
    const auto run = [&] {
      absl::StatusOr<fsdp::Step> step = toy.shards().BeginStep({.global_microbatches = 4});
      if (!step.ok()) return step.status();
      const UnitId unit(rank.index() == 3 ? 1 : 0);
      absl::Status gathered = toy.shards().Evaluate(unit, rank.stream()).status();
      if (back_end::ComparesCalls(4) && !gathered.ok()) return gathered;
      Must(gathered);
      return step->Finish(rank.stream()).status();
    };
    const absl::Status status = run();
    Expect(!status.ok() && toy.shards().last_step().number == 0);
    if (rank.index() == 3 && replicas == 1) {
      ExpectError(status, {"ranks disagree", "rank 3 issued all-gather of 64 fp32 for \"u1\""});
    }
  });
}

}  // namespace
}  // namespace shard8::testing
