// A run that fails says so, and leaves something to go back to.

#include <filesystem>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

train::Options Small(const TempFolder& folder, double lr, int64_t steps) {
  train::Options options = FixtureOptions("even");
  options.model += "/config.json";
  options.out = folder.path();
  options.seq_len = 8;
  options.microbatch_size = 1;
  options.global_batch = 2;
  options.weight_decay = 0.1;
  options.lr = lr;
  options.steps = steps;
  return options;
}

TEST_CASE("A run that ends diverged fails, and exports nothing") {
  // The last update is huge; the loss is huge; the model is dead; the gradients are NaN.
  const auto [lr, steps] = GENERATE(std::pair(1e3, 1), std::pair(10.0, 3), std::pair(1e30, 1),
                                    std::pair(1e3, 5), std::pair(1e3, 12));
  CAPTURE(lr, steps);
  const TempFolder out;
  train::Options options = Small(out, lr, steps);
  options.export_model = true;
  ExpectError(Run(options).status(), {"nothing was exported", "lower --lr"});
  CHECK(!std::filesystem::exists(out.path() / "model"));
}

TEST_CASE("If all of a run's checkpoints have diverged, its advice leads to the initial state") {
  const TempFolder out;
  const TempFolder fresh;
  train::Options options = Small(out, 1e3, 30);
  options.precision = GENERATE("fp8", "fp32");
  options.checkpoint_every = 2;
  ExpectError(Run(options).status(), {"go on from", "step-00000000", "lower --lr and --resume"});
  CHECK(CheckpointsIn(out) == std::vector<int64_t>{0});
  CHECK(std::filesystem::exists(out.path() / "checkpoints/step-00000002.diverged/manifest.json"));

  options.lr = 1e-4;
  options.steps = 3;
  options.resume = true;
  const Run resumed(options);
  Must(resumed.status());
  CHECK(resumed.Record()["phases"].size() == 1);
  options.out = fresh.path();
  ExpectSameCurve(resumed.Lines(), Run(options).Lines(), 0, 0);
}

TEST_CASE("A run that diverges later goes back to its last sound checkpoint", "[unsanitized]") {
  const TempFolder out;
  const TempFolder unbroken;
  train::Options options = Small(out, 1e-3, 2);
  options.checkpoint_every = 1;
  options.resume = true;
  Must(Run(options).status());

  // At 10 the loss is huge but stays finite. At 1e30 the weights overflow.
  train::Options wild = options;
  wild.lr = GENERATE(10.0, 1e3, 1e30);
  wild.steps = 8;
  CAPTURE(wild.lr);
  ExpectError(Run(wild).status(), {"go on from", "step-00000002, run it again"});
  CHECK(CheckpointsIn(out).back() == 2);

  options.steps = 4;
  const Run resumed(options);
  Must(resumed.status());
  options.out = unbroken.path();
  ExpectSameCurve(resumed.Lines(), Run(options).Lines(), 0, 0);
}

TEST_CASE("A model that has learnt and then does worse than guessing is kept only on request") {
  const TempFolder out;
  train::Options options = Small(out, 1e-2, 60);
  options.device = "cpu";  // Learning takes too many steps for a simulator.
  options.global_batch = options.microbatch_size = 8;
  options.checkpoint_every = 60;
  options.resume = true;
  Must(Run(options).status());
  options.lr = 0.4;
  options.steps = 63;
  options.checkpoint_every = 1;
  ExpectError(Run(options).status(), {"diverged", "--allow_high_loss", "go on from"});
  options.allow_high_loss = true;
  const Run allowed(options);
  Must(allowed.status());
  ExpectSaid(allowed, {"Warning: the final model's loss"});
  CHECK(allowed.Lines().back()["loss"] < 2 * allowed.Lines().front()["loss"].get<double>());
  CHECK(CheckpointsIn(out).back() == 63);
}

TEST_CASE("A high loss on new data, or on data that the run has left behind, is no divergence") {
  const TempFolder out;
  const TempFolder inputs;
  train::Options options = Small(out, 3e-2, 100);
  options.device = "cpu";
  const std::string text = options.data;
  options.data = inputs.Write("a.txt", ReadFile(text).substr(0, 32) + std::string(2000, 'a'));
  options.checkpoint_every = 100;
  options.resume = true;
  Must(Run(options).status());
  options.data = text;
  options.lr = 1e-4;
  options.steps = 103;
  const Run resumed(options);
  Must(resumed.status());
  CHECK(resumed.Lines().back()["loss"] > 1.5 * resumed.Lines().front()["loss"].get<double>());
  CHECK(CheckpointsIn(out) == std::vector<int64_t>{100, 103});
}

TEST_CASE("A run whose FP8 gradients all flush to zero has not trained") {
  const TempFolder out;
  train::Options options = Small(out, 1e-3, 2);
  options.precision = "fp8";
  options.fp8_margin = 32;
  options.freeze = "embed|lm_head|norm";
  ExpectError(Run(options).status(), {"vanished", "No step has trained"});
}

TEST_CASE("A run in which no step trained fails, and does not blame the learning rate") {
  const TempFolder out;
  const TempFolder inputs;
  train::Options options = Small(out, 1e-3, 2);
  nlohmann::json config = nlohmann::json::parse(ReadFile(options.model));
  config["initializer_range"] = 1e25;
  options.model = inputs.Write("config.json", config.dump());
  options.checkpoint_every = 1;
  ExpectError(Run(options).status(), {"steps 1 to 2", "--lr is not the cause"});
  CHECK(CheckpointsIn(out).empty());
}

TEST_CASE("A model with a NaN is refused by its file and tensor, before any file changes") {
  const TempFolder out;
  const TempFolder model;
  train::Options options = Small(out, 1e-3, 2);
  model.Write("config.json", ReadFile(options.model));
  std::string weights = ReadFile("tests/train/parity/even/model.safetensors");
  weights.replace(weights.size() - 4, 4, "\xFF\xFF\xFF\x7F");
  const std::string file = model.Write("model.safetensors", weights);
  options.model = model.path();
  options.export_model = true;
  ExpectError(Run(options).status(), {file, "tensor \"model.", "is not finite"});
  CHECK(std::filesystem::is_empty(out.path()));
}

}  // namespace
}  // namespace shard8::testing
