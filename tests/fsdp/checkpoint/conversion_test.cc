// Checkpoints between jobs that keep their masters and moments differently.

#include <cmath>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "fsdp/checkpoint/reader.h"
#include "fsdp/muon.h"
#include "tests/fsdp/checkpoint/marked_model.h"
#include "tests/fsdp/toy.h"
#include "tests/support/back_end.h"
#include "tests/support/files.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

using Tensors = std::map<std::string, Floats>;

fsdp::Options Narrowest() {
  return {.master_dtype = DType::kBF16, .optimizer_state = fsdp::OptimizerState::k8Bit};
}

// On a CPU, a rank's slice of the vector is longer than a chunk of a file.
std::vector<fsdp::UnitSpec> ConvertedUnits() {
  return {{"unit",
           {Vector("vector", back_end::IsSlow() ? 1100 : 600'011),
            {"matrix", {21, 30}, DType::kBF16, true, 1, 1, fsdp::Normal(0, "matrix", 1)},
            Vector("frozen", 300, false)},
           0}};
}

struct ConvertingJob {
  // Loads from one folder if it has a checkpoint, trains, and saves to another.
  absl::Status Run(const std::filesystem::path& from, const std::filesystem::path& to,
                   int steps = 0) const {
    absl::Status status;
    OnRanks(ranks, [&](Rank& rank) {
      const Toy toy(rank, units, options);
      const fsdp::AdamWOptions adamw = {.groups = {{}, {}}};
      std::unique_ptr<fsdp::Optimizer> optimizer;
      if (muon) {
        optimizer = Must(fsdp::Muon::Create(toy.shards(), {{1}, adamw}));
      } else {
        optimizer = Must(fsdp::AdamW::Create(toy.shards(), adamw));
      }
      const fsdp::ModelPart part = {&toy.shards(), optimizer->State()};
      const absl::Status loaded = CheckpointerFor(rank, from)->Load(rank.stream(), {part}).status();
      if (rank.index() == 0) status = loaded;
      for (int index = 0; index < steps; ++index) {
        fsdp::Step step = toy.Begin();
        fsdp::Pass pass = toy.Backward(step, 0);
        for (const int i : {0, 1}) toy.Produce(pass, i, Random(pass.grad(i).view.count, index));
        toy.Finish(step);
        Must(optimizer->Step(rank.stream(), 0.1));
      }
      const auto saver = CheckpointerFor(rank, to);
      Must(ranks == 2 ? saver->StartSave(rank.stream(), {part}, {1})
                      : saver->Save(rank.stream(), {part}, {1}));
      Must(saver->Wait(rank.stream()));
    });
    return status;
  }

  int ranks = 1;
  fsdp::Options options;
  bool muon = false;
  std::vector<fsdp::UnitSpec> units = ConvertedUnits();
};

Tensors FloatsIn(const std::filesystem::path& folder) {
  auto reader = Must(fsdp::CheckpointReader::Open(folder / "step-00000001"));
  Tensors tensors;
  for (const auto& [key, tensor] : reader.manifest().tensors) {
    if (tensor.dtype != "F32") continue;
    const std::string bytes = Must(reader.ReadWhole(key, "F32"));
    tensors[key].resize(bytes.size() / sizeof(float));
    bytes.copy(reinterpret_cast<char*>(tensors[key].data()), bytes.size());
  }
  return tensors;
}

TEST_CASE("Narrow masters and moments pass whole through FP32 ones, at other rank counts") {
  fsdp::Options narrow = Narrowest();
  narrow.optimizer_state = GENERATE(fsdp::OptimizerState::kBF16, fsdp::OptimizerState::k8Bit);
  const bool muon = GENERATE(false, true);
  fsdp::Options offloaded = narrow;
  offloaded.offload = fsdp::Offload::kOptimizer;
  const TempFolder none, first, wide, again;
  Must(ConvertingJob{2, muon ? offloaded : narrow, muon}.Run(none.path(), first.path(), 2));
  Must(ConvertingJob{3, {}, muon}.Run(first.path(), wide.path()));
  Must(ConvertingJob{1, muon ? narrow : offloaded, muon}.Run(wide.path(), again.path()));
  const Tensors saved = FloatsIn(first.path());
  CHECK(saved.size() == (muon ? 6 : 7));
  CHECK(saved.at(muon ? "muon.momentum_buffer/matrix" : "adamw.exp_avg/matrix").back() != 0);
  CHECK((FloatsIn(wide.path()) == saved));
  CHECK((FloatsIn(again.path()) == saved));
  CHECK(ReadFile(first.path() / "step-00000001/manifest.json").find("\"format_version\":1,") !=
        std::string::npos);
}

TEST_CASE("FP32 masters and moments are rounded to nearest as they load into narrow ones") {
  const TempFolder none, wide, narrow;
  Must(ConvertingJob{3}.Run(none.path(), wide.path(), 2));
  Must(ConvertingJob{2, Narrowest()}.Run(wide.path(), narrow.path()));
  const Tensors rounded = FloatsIn(narrow.path());
  for (const auto& [key, values] : FloatsIn(wide.path())) {
    CAPTURE(key);
    if (key.starts_with("weights/")) {
      ExpectEqual(rounded.at(key), Round(DType::kBF16, values));
      continue;
    }
    if (key.starts_with("adamw.exp_avg/")) {
      ExpectClose(rounded.at(key), values, 0.501 / 127);
      continue;
    }
    // Squares have three bits of mantissa, and a floor far below the largest.
    for (size_t i = 0; i < values.size(); ++i) {
      Expect(std::abs(rounded.at(key)[i] - values[i]) <= values[i] / 16 + 0x1p-30F);
    }
  }
}

TEST_CASE("The checkpoint of format 1 loads into narrow and offloaded state") {
  fsdp::Options options = Narrowest();
  options.offload = fsdp::Offload::kOptimizer;
  const TempFolder out;
  Must(ConvertingJob{2, options, false, MixedUnits()}.Run("tests/fsdp/checkpoint/format_1",
                                                          out.path()));
  const Tensors before = FloatsIn("tests/fsdp/checkpoint/format_1"), after = FloatsIn(out.path());
  CHECK(after.size() == before.size());
  for (const auto& [key, values] : before) {
    ExpectClose(after.at(key), values,
                key.starts_with("fp8.")       ? 0
                : key.starts_with("weights/") ? 0x1p-8
                                              : 0x1p-4);
  }
}

TEST_CASE("A change of optimizer is refused by name") {
  const bool muon = GENERATE(false, true);
  const TempFolder none, saved, unused;
  Must(ConvertingJob{1, {}, muon}.Run(none.path(), saved.path()));
  ExpectError(ConvertingJob{2, {}, !muon}.Run(saved.path(), unused.path()),
              {"another optimizer", muon ? "muon trained \"matrix\" there, and adamw does here"
                                         : "adamw trained \"matrix\" there, and muon does here"});
}

}  // namespace
}  // namespace shard8::testing
