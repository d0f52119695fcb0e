#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/fsdp/checkpoint/marked_model.h"
#include "tests/fsdp/toy.h"
#include "tests/support/file_size_limit.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// On all ranks, and with the model left as it was.
void ExpectRefused(const fs::path& folder, std::initializer_list<std::string_view> reason,
                   const std::vector<fsdp::UnitSpec>& units = MixedUnits()) {
  OnRanks(2, [&](Rank& rank) {
    const MarkedModel model(rank, units);
    ExpectError(CheckpointerFor(rank, folder)->Load(rank.stream(), {model.part()}).status(),
                reason);
    model.ExpectMark(0);
  });
}

TEST_CASE("A file that is missing, cut short or has a flipped bit is named, and nothing loads") {
  const TempFolder folder;
  SaveMarks(3, folder.path(), {1});
  // Of 3 ranks the last holds nothing, and the second holds what only one rank reads.
  for (const std::string name :
       {"step-00000001/rank-00002.safetensors", "step-00000001/rank-00001.safetensors",
        "step-00000001/manifest.json"}) {
    CAPTURE(name);
    const std::string whole = ReadFile(folder.path() / name);
    for (const size_t at : {size_t{0}, whole.size() / 8, whole.size() / 2, whole.size() - 1}) {
      std::string flipped = whole;
      flipped[at] ^= 1;
      ExpectRefused(folder.path(), {folder.Write(name, flipped)});
    }
    ExpectRefused(folder.path(), {folder.Write(name, whole.substr(0, whole.size() - 1))});
    fs::remove(folder.path() / name);
    if (!name.ends_with(".json")) ExpectRefused(folder.path(), {name, "is missing"});
    folder.Write(name, whole);
  }
  ExpectNewest(2, folder.path(), 1);
}

TEST_CASE("All ranks pass over a damaged checkpoint, which the next save renames") {
  const TempFolder folder;
  SaveMarks(2, folder.path(), {1, 3});
  // A sound file, but of another step.
  const std::string name = "step-00000003/rank-00001.safetensors";
  folder.Write(name, ReadFile(folder.path() / "step-00000001/rank-00001.safetensors"));
  OnRanks(3, [&](Rank& rank) {
    const MarkedModel model(rank);
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    const fsdp::LoadResult loaded = Must(checkpointer->Load(rank.stream(), {model.part()}));
    Expect(loaded.progress->step == 1 && loaded.damaged.size() == 1);
    ExpectError(loaded.damaged[0], {name, "checksum"});
    model.ExpectMark(1);
    Must(checkpointer->Save(rank.stream(), {model.part()}, {2}));
    Must(checkpointer->Save(rank.stream(), {model.part()}, {3}));
  });
  CHECK(NamesIn(folder.path()) == Names{"step-00000002", "step-00000003", "step-00000003.damaged"});
}

TEST_CASE("Another model, another optimizer or a newer format is refused by name") {
  const TempFolder folder;
  SaveMarks(2, folder.path(), {1, 2});
  const auto refused = [&](const std::function<void(std::vector<fsdp::UnitSpec>&)>& change,
                           std::initializer_list<std::string_view> reason) {
    std::vector<fsdp::UnitSpec> units = MixedUnits();
    change(units);
    ExpectRefused(folder.path(), reason, units);
  };
  refused([](auto& units) { units[0].params[0].shape = {2, 3}; },
          {"step-00000002 is of a different model", "\"six\" is F32 [6] there and F32 [2, 3]"});
  refused([](auto& units) { units[0].params.push_back(Vector("new", 1)); },
          {"\"new\" is not in it"});
  refused([](auto& units) { units.pop_back(); }, {"\"custom\" is in it, but not in this model"});
  refused([](auto& units) { units[1].params[1].trainable = true; },
          {"other frozen parameters", "adamw.exp_avg/frozen"});

  const std::string name = "step-00000002/manifest.json";
  folder.Write(name, absl::StrReplaceAll(ReadFile(folder.path() / name),
                                         {{"\"format_version\":1", "\"format_version\":3"}}));
  ExpectRefused(folder.path(), {name, "format_version 3", "newer"});
}

TEST_CASE("Weights load without the optimizer that saved them, and in another precision") {
  const TempFolder folder;
  SaveMarks(2, folder.path(), {1});
  std::vector<fsdp::UnitSpec> units = MixedUnits();
  units[2].params[0].dtype = DType::kF32;
  units[2].params[0].trainable = false;
  ExpectNewest(1, folder.path(), 1, units);
}

TEST_CASE("A disk that is full for one rank is an error on all, and leaves earlier checkpoints") {
  const TempFolder folder;
  SaveMarks(2, folder.path(), {1, 2});
  {
    const FileSizeLimit limit(
        fs::file_size(folder.path() / "step-00000002/rank-00001.safetensors"));
    OnRanks(2, [&](Rank& rank) {
      const MarkedModel model(rank);
      const auto checkpointer = CheckpointerFor(rank, folder.path(), /*keep=*/1);
      ExpectError(checkpointer->Save(rank.stream(), {model.part()}, {3}),
                  {"cannot write", "step-00000003/rank-00000.safetensors"});
      Must(checkpointer->StartSave(rank.stream(), {model.part()}, {4}));
      ExpectError(checkpointer->Wait(rank.stream()), {"step-00000004/rank-00000.safetensors"});
      Expect(!checkpointer->saved_step().has_value());
    });
  }
  CHECK(NamesIn(folder.path()) == Names{"step-00000001", "step-00000002"});
  ExpectNewest(2, folder.path(), 2);
}

TEST_CASE("A save that cannot work is an error on all ranks, and the next one works") {
  const TempFolder folder;
  SaveMarks(1, folder.path(), {2});
  const std::string in_the_way = folder.Write("step-00000004", "mine");
  const TempFolder others;
  OnRanks(2, [&](Rank& rank) {
    const MarkedModel model(rank);
    const auto checkpointer = CheckpointerFor(rank, folder.path());
    const auto save = [&](int64_t step, const fsdp::ModelPart& part) {
      return checkpointer->Save(rank.stream(), {part}, {step});
    };
    ExpectError(save(2, model.part()), {"cannot save step 2 beside", "step-00000002"});
    ExpectError(save(4, model.part()), {"cannot create the folder", in_the_way});
    ExpectError(save(-1, model.part()), {"from 0"});
    ExpectError(save(5 + rank.index(), model.part()), {"the same step"});
    const auto with_state = [&](const fsdp::StateTensor& tensor) {
      fsdp::ModelPart part = model.part();
      if (rank.index() == 1) part.state.push_back(tensor);
      return save(5, part);
    };
    const View like_matrix = model.part().shards->params()[1].weights;
    ExpectError(with_state({9, "m", {}}), {"has no parameter"});
    ExpectError(with_state({1, "a/b", like_matrix}), {"no slash"});
    ExpectError(with_state({1, "m", like_matrix.First(1)}), {"has 1 elements"});
    ExpectError(with_state({1, "adamw.exp_avg", like_matrix}), {"twice"});
    ExpectError(with_state({1, "m", like_matrix}), {"do not make up the tensor"});
    ExpectError(with_state({1, "\xFF", like_matrix}), {"UTF-8"});
    fsdp::Step step = Must(model.part().shards->BeginStep({}));
    ExpectError(save(5, model.part()), {"cannot save or load now"});
    Must(step.Finish(rank.stream()));
    Must(save(5, model.part()));

    // As on hosts that have a disk each.
    const fs::path own = others.path() / std::to_string(rank.index());
    fs::create_directories(own / "step-00000001");
    ExpectError(CheckpointerFor(rank, own)->Save(rank.stream(), {model.part()}, {1}),
                {"rank-00001.safetensors is missing", "the same folder"});
  });
  CHECK(NamesIn(folder.path()) == Names{"step-00000002", "step-00000004", "step-00000005"});
  CHECK(ReadFile(in_the_way) == "mine");
}

TEST_CASE("Nothing is saved after a communicator error") {
  for (const int ranks : {1, 2}) {
    const TempFolder folder;
    OnRanks(ranks, [&](Rank& rank) {
      const MarkedModel model(rank);
      const auto checkpointer = CheckpointerFor(rank, folder.path());
      // On the other rank the failure may already come here.
      absl::Status status = checkpointer->StartSave(rank.stream(), {model.part()}, {1});
      if (rank.index() == 0) rank.ranks().Abort(absl::InternalError("a cable came out"));
      status.Update(checkpointer->Wait(rank.stream()));
      ExpectError(status, {"a cable came out"});
      Expect(!checkpointer->Save(rank.stream(), {model.part()}, {2}).ok());
    });
    CHECK(Must(fsdp::ListCheckpoints(folder.path())).empty());
    CHECK(!fs::exists(folder.path() / "step-00000002"));
  }
}

}  // namespace
}  // namespace shard8::testing
