#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "tests/fsdp/checkpoint/marked_model.h"
#include "tests/fsdp/toy.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<int64_t>;

TEST_CASE("Every element saved on 4 ranks is in its place on 1, 3 and 8") {
  const TempFolder folder;
  const fs::path path = folder.path() / "my runs" / "été";
  SaveMarks(4, path, {7});
  for (const int ranks : {1, 3, 8}) ExpectNewest(ranks, path, 7);
}

TEST_CASE("Slices of several chunks load where the new cuts fall within chunks") {
  const TempFolder folder;
  const std::vector<fsdp::UnitSpec> units = {{"u", {Vector("long", 600'001, false)}}};
  SaveMarks(2, folder.path(), {1}, units);
  ExpectNewest(3, folder.path(), 1, units);
}

TEST_CASE("The checkpoint of format 1 loads") {
  for (const int ranks : {1, 3}) ExpectNewest(ranks, "tests/fsdp/checkpoint/format_1", 1);
}

// Without the headers.
int64_t TensorBytes(const fs::path& file) {
  const std::string bytes = ReadFile(file);
  return std::ssize(bytes) - 8 - static_cast<uint8_t>(bytes[0]) -
         256 * static_cast<uint8_t>(bytes[1]);
}

TEST_CASE("Replicas share the writing, store nothing twice, and all load") {
  const TempFolder plain;
  const TempFolder hybrid;
  SaveMarks(1, plain.path(), {1});
  OnRanks(4, [&](Rank& rank) {
    const MarkedModel model(rank, MixedUnits(), /*replicas=*/2);
    const auto loaded =
        Must(CheckpointerFor(rank, plain.path())->Load(rank.stream(), {model.part()}));
    model.ExpectMark(1);
    Must(CheckpointerFor(rank, hybrid.path())
             ->Save(rank.stream(), {model.part()}, *loaded.progress));
  });
  int64_t total = 0;
  for (const char* rank : {"0", "1", "2", "3"}) {
    const int64_t bytes = TensorBytes(hybrid.path() / "step-00000001" /
                                      (std::string("rank-0000") + rank + ".safetensors"));
    CHECK(bytes > 0);
    total += bytes;
  }
  CHECK(total == TensorBytes(plain.path() / "step-00000001/rank-00000.safetensors"));
  ExpectNewest(3, hybrid.path(), 1);
}

TEST_CASE("Checkpoints move between layouts in which ranks hold different parameters") {
  const TempFolder whole;
  const TempFolder staged;
  SaveMarks(2, whole.path(), {3});
  const std::vector<fsdp::UnitSpec> units = MixedUnits();
  OnRanks(3, [&](Rank& rank) {
    // Rank 0 has two stages and the others share one. Unit 0 is tied between them.
    const auto stage = Must(rank.ranks().Split(rank.index() == 0 ? 0 : 1));
    const MarkedModel first(rank, {units[0], units[rank.index() == 0 ? 2 : 1]}, 1, stage.get());
    std::optional<MarkedModel> second;
    std::vector<fsdp::ModelPart> parts = {first.part()};
    if (rank.index() == 0) {
      parts.push_back(second.emplace(rank, std::vector{units[3]}, 1, stage.get()).part());
    }
    const auto loaded = Must(CheckpointerFor(rank, whole.path())->Load(rank.stream(), parts));
    first.ExpectMark(3);
    if (second.has_value()) second->ExpectMark(3);
    Must(CheckpointerFor(rank, staged.path())->Save(rank.stream(), parts, *loaded.progress));
  });
  ExpectNewest(2, staged.path(), 3);
}

TEST_CASE("A background save holds the values of its start, and the step's flags complete it") {
  const TempFolder folder;
  OnRanks(3, [&](Rank& rank) {
    MarkedModel model(rank);
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    for (const int mark : {1, 2}) {
      model.Mark(mark);
      Must(checkpointer->StartSave(rank.stream(), {model.part()}, {mark}));
      model.Mark(9);
      const int64_t reductions = rank.ranks().traffic().all_reduces;
      Must(checkpointer->Poll(rank.stream(), 1));
      Expect(rank.ranks().traffic().all_reduces == reductions);
      Expect(std::ssize(Must(fsdp::ListCheckpoints(folder.path()))) == mark - 1);
      while (checkpointer->saved_step() != mark) {
        fsdp::Step step = Must(model.part().shards->BeginStep({}));
        const auto result = Must(step.Finish(rank.stream(), rank.Put({checkpointer->writing()})));
        Must(checkpointer->Poll(rank.stream(), result.sums[0]));
      }
      Must(checkpointer->Load(rank.stream(), {model.part()}));
      model.ExpectMark(mark);
    }
  });
}

TEST_CASE("Loading makes gathered copies stale, and training goes on as if unbroken") {
  const TempFolder folder;
  Floats unbroken;
  for (const bool resumes : {false, true}) {
    OnRanks(resumes ? 1 : 2, [&](Rank& rank) {
      const Toy toy(rank, Stack(2, 100));
      const auto adamw = Must(fsdp::AdamW::Create(toy.shards()));
      const fsdp::ModelPart part = {&toy.shards(), adamw->State()};
      const auto checkpointer = CheckpointerFor(rank, folder.path());
      if (resumes) {
        Must(toy.shards().Unshard(UnitId(0)));
        Must(checkpointer->Load(rank.stream(), {part}));
        const Floats loaded = toy.Weights(0);
        const fsdp::Pass pass = Must(toy.shards().Evaluate(UnitId(0), rank.stream()));
        ExpectEqual(rank.Get(pass.param(0)), loaded);
        Expect(loaded != Counting(100));
      }
      for (int index = resumes ? 2 : 0; index < 4; ++index) {
        fsdp::Step step = toy.Begin();
        toy.RunRound(step, 0, index % 2 == 0 ? 4 : -1);
        toy.Finish(step);
        Must(adamw->Step(rank.stream(), 0.5));
        if (index == 1) Must(checkpointer->StartSave(rank.stream(), {part}, {2}));
      }
      Must(checkpointer->Wait(rank.stream()));
      const Floats weights = toy.Weights(1);
      if (resumes) ExpectEqual(weights, unbroken);
      if (!resumes && rank.index() == 0) unbroken = weights;
    });
  }
}

TEST_CASE("Saving and loading take no device memory") {
  const TempFolder folder;
  OnRanks(1, [&](Rank& rank) {
    const MarkedModel model(rank);
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    const int64_t allocations = rank.device().memory_stats().allocations;
    Expect(!Must(checkpointer->Load(rank.stream(), {model.part()})).progress.has_value());
    Must(checkpointer->Save(rank.stream(), {model.part()}, {0}));
    Must(checkpointer->StartSave(rank.stream(), {model.part()}, {1}));
    Expect(Must(checkpointer->Load(rank.stream(), {model.part()})).progress->step == 1);
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

TEST_CASE("A checkpoint loads by its step, and may leave out frozen weights") {
  const TempFolder folder, partial;
  SaveMarks(2, folder.path(), {2, 3});
  OnRanks(3, [&](Rank& rank) {
    const MarkedModel model(rank);
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    Expect(Must(checkpointer->LoadAt(rank.stream(), {model.part()}, 2)).step == 2);
    model.ExpectMark(2);
    ExpectError(checkpointer->LoadAt(rank.stream(), {model.part()}, 1).status(), {"those of 2, 3"});

    const auto saver = CheckpointerFor(rank, partial.path());
    fsdp::ModelPart part = {model.part().shards, {}, /*omitted=*/{1}};
    ExpectError(saver->Save(rank.stream(), {part}, {1}), {"only frozen parameters"});
    part.omitted = {2};
    Must(saver->Save(rank.stream(), {part}, {1}));
    Must(saver->Load(rank.stream(), {part}));
    model.ExpectMark(2);
    ExpectError(saver->Load(rank.stream(), {{part.shards}}).status(), {"is not in it"});
  });
}

TEST_CASE("Pruning waits for a newer checkpoint, and spares what it did not write") {
  const TempFolder folder;
  const TempFolder elsewhere;
  SaveMarks(2, folder.path(), {2, 3});
  SaveMarks(1, elsewhere.path(), {1});
  fs::create_directory_symlink(elsewhere.path() / "step-00000001", folder.path() / "step-00000001");
  folder.Write("step-00000002/notes.txt", "mine");
  OnRanks(2, [&](Rank& rank) {
    const MarkedModel model(rank);
    Must(CheckpointerFor(rank, folder.path())->StartSave(rank.stream(), {model.part()}, {4}));
  });
  CHECK(Must(fsdp::ListCheckpoints(folder.path())) == Steps{1, 2, 3});
  ExpectNewest(1, folder.path(), 3);

  SaveMarks(1, folder.path(), {5});
  CHECK(Must(fsdp::ListCheckpoints(folder.path())) == Steps{1, 3, 5});
  CHECK(!fs::exists(folder.path() / "step-00000004"));
  CHECK(NamesIn(folder.path() / "step-00000002") == std::vector<std::string>{"notes.txt"});
  ExpectNewest(1, elsewhere.path(), 1);
  OnRanks(1, [&](Rank& rank) {
    const MarkedModel model(rank);
    Must(CheckpointerFor(rank, folder.path(), 0)->Save(rank.stream(), {model.part()}, {6}));
  });
  CHECK(Must(fsdp::ListCheckpoints(folder.path())) == Steps{1, 3, 5, 6});
}

}  // namespace
}  // namespace shard8::testing
