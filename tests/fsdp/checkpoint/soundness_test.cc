// A checkpoint holds what was saved, and is one from which training can go on.

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/fsdp/checkpoint/marked_model.h"
#include "tests/fsdp/toy.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

using SavedSteps = std::vector<int64_t>;

void Overwrite(Rank& rank, fsdp::ShardManager& shards, int64_t element, float value) {
  const fsdp::ShardWriter writer = Must(shards.Write(rank.stream()));
  const fsdp::ParamShard& param = shards.params()[0];
  const int64_t local = element - param.offset;
  if (local >= 0 && local < param.weights.count) rank.Set(param.weights.Slice(local, 1), {value});
}

TEST_CASE("Slices that overlap are saved only if their values agree") {
  // With three ranks, the second mesh cuts the weight and the first does not.
  const int ranks = GENERATE(2, 3);
  const bool in_background = GENERATE(false, true);
  const TempFolder folder;
  OnRanks(ranks, [&](Rank& rank) {
    const auto mesh = Must(rank.ranks().Split(rank.index() == 0 ? 0 : 1, 0));
    const auto shards = Must(fsdp::ShardManager::Create({mesh.get()}, {{"u", {Vector("w", 200)}}}));
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    const auto save = [&](int64_t step) {
      if (!in_background) return checkpointer->Save(rank.stream(), {{shards.get()}}, {step});
      Must(checkpointer->StartSave(rank.stream(), {{shards.get()}}, {step}));
      return checkpointer->Wait(rank.stream());
    };
    Must(save(1));
    if (rank.index() > 0) Overwrite(rank, *shards, 199, -1);
    ExpectError(save(2),
                {absl::StrCat("ranks 0 and ", ranks - 1), "different values", "weights/w"});
  });
  CHECK(NamesIn(folder.path()) == std::vector<std::string>{"step-00000001"});
}

TEST_CASE("Host state of which a checkpoint holds one copy must be the same on all ranks") {
  const TempFolder folder;
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(1));
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    uint64_t count = rank.index();
    const fsdp::ModelPart part = {
        &toy.shards(),
        {{0, "count", {&count, DType::kU64, 1}, fsdp::StateTensor::Kind::kWholeOnHost}}};
    ExpectError(checkpointer->Save(rank.stream(), {part}, {1}), {"different values", "count/w0"});
    count = 7;
    const auto save = [&](const char* first, const char* second) {
      return checkpointer->Save(rank.stream(), {part}, {1, rank.index() == 0 ? first : second});
    };
    ExpectError(save("here", "there"), {"different values", "caller/state"});
    ExpectError(save("", "there"), {"different values", "caller/state"});
    Must(save("here", ""));
  });
}

TEST_CASE("A trainable weight that is not finite is never saved, but a frozen mask is") {
  const float value = GENERATE(NAN, -INFINITY);
  const TempFolder folder;
  OnRanks(2, [&](Rank& rank) {
    const auto checkpointer = CheckpointerFor(rank, folder.path(), /*keep=*/1);
    const Toy frozen(rank, {{"u", {Vector("mask", 200, false), Vector("w", 1)}}});
    Overwrite(rank, frozen.shards(), 199, -INFINITY);
    Must(checkpointer->Save(rank.stream(), {{&frozen.shards()}}, {1}));

    const Toy toy(rank, Stack(1, 200));
    Overwrite(rank, toy.shards(), 199, value);
    ExpectError(checkpointer->Save(rank.stream(), {{&toy.shards()}}, {2}),
                {"\"w0\"", "not finite"});
    Must(checkpointer->StartSave(rank.stream(), {{&toy.shards()}}, {2}));
    ExpectError(checkpointer->Wait(rank.stream()), {"\"w0\"", "not finite"});
  });
  CHECK(NamesIn(folder.path()) == std::vector<std::string>{"step-00000001"});
}

TEST_CASE("Loading passes over a checkpoint whose trainable weights are not finite") {
  const TempFolder folder;
  OnRanks(2, [&](Rank& rank) {
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    const Toy frozen(rank, {{"u", {Vector("w0", 200, false), Vector("w1", 200)}}});
    Must(checkpointer->Save(rank.stream(), {{&frozen.shards()}}, {1}));
    Overwrite(rank, frozen.shards(), 199, NAN);
    Must(checkpointer->Save(rank.stream(), {{&frozen.shards()}}, {2}));

    const Toy toy(rank, Stack(2, 200));
    const fsdp::LoadResult loaded = Must(checkpointer->Load(rank.stream(), {{&toy.shards()}}));
    Expect(loaded.progress->step == 1);
    ExpectError(loaded.damaged.at(0), {"step-00000002", "\"w0\"", "not finite"});
    ExpectEqual(toy.Weights(0), Counting(200));
  });
}

TEST_CASE("A save that one rank's open pass prevents leaves held units and the ranks in step") {
  const TempFolder folder;
  OnRanks(2, [&](Rank& rank) {
    const Toy toy(rank, Stack(1), {.reduce = fsdp::Reduce::kOnRequest});
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    Must(toy.shards().Unshard(UnitId(0)));
    {
      std::optional<fsdp::Pass> pass;
      if (rank.index() == 1) pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
      ExpectError(checkpointer->Save(rank.stream(), {{&toy.shards()}}, {1}), {"or a pass"});
    }
    Must(checkpointer->Save(rank.stream(), {{&toy.shards()}}, {1}));
    Must(checkpointer->Load(rank.stream(), {{&toy.shards()}}));
    if (rank.index() == 0) Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
    ExpectEqual(toy.Weights(0), Counting(3));
  });
}

TEST_CASE("Saves through skipped steps keep the last checkpoint after which a step succeeded") {
  const TempFolder folder;
  const auto train = [&](const Floats& gradients) {
    OnRanks(2, [&](Rank& rank) {
      const Toy toy(rank, Stack(1));
      const auto checkpointer = CheckpointerFor(rank, folder.path());
      Must(checkpointer->Load(rank.stream(), {{&toy.shards()}}));
      int64_t number = checkpointer->saved_step().value_or(0);
      for (const float gradient : gradients) {
        fsdp::Step step = toy.Begin();
        toy.RunRound(step, 0, gradient);
        toy.Finish(step);
        Must(checkpointer->StartSave(rank.stream(), {{&toy.shards()}}, {++number}));
      }
      Must(checkpointer->Wait(rank.stream()));
    });
    return Must(fsdp::ListCheckpoints(folder.path()));
  };
  CHECK(train({1, 1, 1, NAN, NAN, NAN}) == SavedSteps{2, 6});
  CHECK(train({NAN, NAN}) == SavedSteps{2, 8});
  CHECK(train({1}) == SavedSteps{8, 9});
}

}  // namespace
}  // namespace shard8::testing
