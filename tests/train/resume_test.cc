#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/support/file_size_limit.h"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Steps = std::vector<int64_t>;

train::Options Quick(const TempFolder& out, int64_t steps) {
  train::Options options = FixtureOptions("tied");
  options.out = out.path();
  options.steps = steps;
  options.seq_len = 8;
  options.global_batch = 4;
  options.microbatch_size = 1;
  options.shuffle = true;
  options.reproducible = true;
  return options;
}

TEST_CASE("In FP8, a run saved on 2 ranks and resumed on 3 continues bit for bit") {
  const TempFolder inputs;
  // A history that wraps around, a mix of recipes with stochastic rounding, and FP4.
  for (const json& config : {json{{"history", 2}}, Fp8Configs().back(), json{{"recipe", "nvfp4"}},
                             json{{"recipe", "mxfp4"}}}) {
    const TempFolder whole;
    const TempFolder broken;
    train::Options options = Quick(whole, 6);
    options.precision = "fp8";
    options.fp8_config = Fp8Options("tied", inputs, config).fp8_config;
    options.fp8_stats = options.export_model = true;
    options.warmup_steps = 5;
    const Run unbroken(options);

    options.out = broken.path();
    options.steps = 4;
    options.checkpoint_every = 3;
    Must(Run(options).status());
    // As if the run had died while saving step 4.
    fs::remove(broken.path() / "checkpoints/step-00000004/manifest.json");
    options.steps = 6;
    options.ranks = 3;
    options.resume = true;
    const Run resumed(options);
    CHECK(CurveOf(resumed) == CurveOf(unbroken));
    CHECK(resumed.Lines("fp8.jsonl") == unbroken.Lines("fp8.jsonl"));
    CHECK((ReadFile(broken.path() / "model/model.safetensors") ==
           ReadFile(whole.path() / "model/model.safetensors")));
    ExpectSaid(resumed, {"Resuming from the checkpoint of step 3", "--ranks was 2 and is now 3"});
    CHECK(CheckpointsIn(broken) == Steps{3, 6});
    // What the resumed run replaced is kept.
    CHECK(resumed.Lines("earlier/metrics.jsonl").at(0)["step"] == 4);
    CHECK(fs::exists(broken.path() / "earlier/run.json"));
    CHECK(fs::exists(broken.path() / "earlier/model/model.safetensors"));
  }
}

TEST_CASE(
    "Under each of the optimizer's flags, a run saved on 2 ranks continues on 3 bit for bit") {
  const size_t mode = GENERATE(range<size_t>(0, OptimizerModes({}).size()));
  if (kSanitized && mode + 1 < OptimizerModes({}).size()) return;  // The last has every flag.
  CAPTURE(mode);
  const TempFolder whole, broken;
  train::Options options = Quick(whole, 4);
  static_cast<train::OptimizerOptions&>(options) = OptimizerModes(options)[mode];
  options.precision = "fp8";
  options.export_model = true;
  const Run unbroken(options);
  options.out = broken.path();
  options.checkpoint_every = 2;
  Must(Run(options).status());
  fs::remove_all(broken.path() / "checkpoints/step-00000004");
  options.ranks = 3;
  options.resume = true;
  CHECK(CurveOf(Run(options)) == CurveOf(unbroken));
  CHECK((ReadFile(broken.path() / "model/model.safetensors") ==
         ReadFile(whole.path() / "model/model.safetensors")));
}

TEST_CASE("One rank's wish to stop saves that step on all, without --checkpoint_every") {
  const TempFolder whole;
  const TempFolder out;
  train::Options options = Quick(out, 5);
  options.resume = options.export_model = true;
  // Each of two ranks asks once at the start and once in each step.
  options.should_stop = [calls = std::make_shared<std::atomic<int>>()] { return ++*calls == 6; };
  const Run stopped(options);
  CHECK(absl::IsCancelled(stopped.status()));
  ExpectSaid(stopped, {"starting from step 1", "Stopped after step 2", "--resume"});
  CHECK(CheckpointsIn(out) == Steps{2});
  CHECK(!fs::exists(out.path() / "model"));
  out.Write("metrics.jsonl",
            ReadFile(out.path() / "metrics.jsonl") + "{\"step\":1");  // Of 10, say.
  CHECK(CurveOf(Run(options)) == CurveOf(Run(Quick(whole, 5))));
}

TEST_CASE("A damaged newest checkpoint is named, and the one before it used") {
  const TempFolder out;
  train::Options options = Quick(out, 3);
  options.checkpoint_every = 1;
  const std::vector<json> expected = CurveOf(Run(options));
  const std::string file = out.Write("checkpoints/step-00000003/rank-00001.safetensors", "");
  options.resume = true;
  const Run resumed(options);
  CHECK(CurveOf(resumed) == expected);
  ExpectSaid(resumed, {"damaged", file, "checkpoint of step 2"});

  // A finished run has nothing left to train, and can still export.
  options.export_model = true;
  CHECK(CurveOf(Run(options)) == expected);
  options.model = out.path() / "model";
  options.out = "";
  options.resume = false;
  CHECK(CurveOf(Run(options))[0]["loss"] < expected[0]["loss"]);
}

TEST_CASE("A run that cannot continue the folder's is refused, and changes nothing there") {
  const TempFolder out;
  const TempFolder inputs;
  train::Options saved = Quick(out, 2);
  saved.checkpoint_every = 2;
  Must(Run(saved).status());
  const std::string metrics = ReadFile(out.path() / "metrics.jsonl");
  ExpectError(Run(saved).status(), {out.path().string(), "holds checkpoints", "--resume"});

  saved.resume = true;
  const auto with_config = [&](const char* key, const json& value) {
    json config = json::parse(ReadFile(fs::path(saved.model) / "config.json"));
    config[key] = value;
    train::Options options = saved;
    options.model = inputs.Write("config.json", config.dump());
    return Run(options).status();
  };
  ExpectError(with_config("rms_norm_eps", 0.5), {"different model", "rms_norm_eps", "0.5"});
  ExpectError(with_config("num_hidden_layers", 2), {"different model", "model.layers.2."});
  saved.steps = 1;
  ExpectError(Run(saved).status(), {"step 2", "past --steps=1"});
  CHECK(ReadFile(out.path() / "metrics.jsonl") == metrics);
  CHECK(!fs::exists(out.path() / "earlier"));
}

TEST_CASE("The position in the data survives a change of the batch") {
  const TempFolder whole;
  const TempFolder out;
  train::Options options = Quick(whole, 3);
  options.lr = 0;  // A loss then depends only on the data.
  const std::vector<json> expected = CurveOf(Run(options));
  options.out = out.path();
  options.steps = options.checkpoint_every = 1;
  options.global_batch = 8;
  Must(Run(options).status());
  options.steps = 2;
  options.global_batch = 4;
  options.resume = true;
  CHECK(CurveOf(Run(options)).at(1)["loss"] == expected[2]["loss"]);
}

TEST_CASE("A full disk or an unwritable folder ends the run, and earlier checkpoints stay whole") {
  const TempFolder whole;
  const TempFolder out;
  train::Options options = Quick(out, 2);
  options.checkpoint_every = 1;
  options.resume = true;
  Must(Run(options).status());
  options.steps = 5;
  const absl::Status full = [&] {
    const FileSizeLimit limit(
        fs::file_size(out.path() / "checkpoints/step-00000002/rank-00000.safetensors") / 2);
    return Run(options).status();
  }();
  ExpectError(full, {"cannot write", "step-00000003/rank-00000.safetensors"});
  // Permissions would not stop root.
  const std::string in_the_way = out.Write("checkpoints/step-00000003", "");
  ExpectError(Run(options).status(), {"cannot create the folder", in_the_way});
  CHECK(CheckpointsIn(out) == Steps{1, 2});

  fs::remove(in_the_way);
  const Run resumed(options);
  ExpectSaid(resumed, {"Resuming from the checkpoint of step 2"});
  CHECK(CurveOf(resumed) == CurveOf(Run(Quick(whole, 5))));
}

}  // namespace
}  // namespace shard8::testing
