// Evaluation during a run, and of a model or a kept checkpoint afterwards.

#include <cmath>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

TEST_CASE("--eval_only gives PyTorch's first loss, on any mesh, and writes nothing") {
  const TempFolder out;
  train::Options options = FineTuningOptions("qwen2", "lora");
  options.ranks = GENERATE(1, 2);
  options.pipeline_ranks = options.ranks;
  options.eval_sequences = options.global_batch;
  options.out = out.path();
  const float expected = FixtureSteps("qwen2", "lora")[0]["loss"];
  ExpectClose({static_cast<float>(EvaluatedLoss(options))}, {expected}, 1e-5);
  CHECK(std::filesystem::is_empty(out.path()));
  options.eval_only = true;
  ExpectSaid(Run(options), {absl::StrFormat("perplexity %d.", static_cast<int>(std::exp(expected))),
                            "of 6 of the 23 sequences; --eval_sequences takes more"});
}

TEST_CASE("--eval_only allocates no gradient and no optimizer state") {
  train::Options options = FixtureOptions("even");
  options.precision = "fp8";
  options.eval_only = true;
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->EvaluateBefore(1, 2));
    const MemoryStats memory = rank.device().memory_stats();
    for (const Purpose purpose :
         {Purpose::kGradientShards, Purpose::kFullGradients, Purpose::kOptimizerState}) {
      Expect(memory.bytes_by_purpose[static_cast<int>(purpose)] == 0);
    }
  });
}

TEST_CASE("An evaluation of many steps' worth is that of one large batch", "[cpu]") {
  train::Options options = FineTuningOptions("qwen2", "chat");
  options.eval_sequences = 1000;
  options.microbatch_size = options.global_batch = 23;
  const auto whole = static_cast<float>(EvaluatedLoss(options));
  options.microbatch_size = options.global_batch = 1;
  ExpectClose({static_cast<float>(EvaluatedLoss(options))}, {whole}, 1e-6);
}

TEST_CASE("Any kept checkpoint evaluates and exports as the run was at its step") {
  const TempFolder out;
  const bool with_lora = GENERATE(false, true);
  train::Options options = FineTuningOptions("qwen2", with_lora ? "lora" : "chat");
  options.precision = with_lora ? "fp8" : "fp32";
  options.val_data = options.data;
  options.eval_sequences = 2;
  options.steps = 4;
  const train::Options untrained = options;
  options.out = out.path();
  options.eval_every = 2;
  options.checkpoint_every = 1;
  options.keep_checkpoints = 3;
  const Run run(options);
  const std::vector<json> lines = CurveOf(run);
  CHECK((!lines[0].contains("val_loss") && !lines[2].contains("val_loss")));
  CHECK(CheckpointsIn(out) == std::vector<int64_t>{2, 3, 4});
  for (int step = 1; step <= 4; ++step) {
    ExpectSaid(run, {absl::StrFormat("Saved %s/checkpoints/step-%08d\n", options.out, step)});
  }

  const auto expect_loss_of = [&](int step, const train::Options& evaluated) {
    ExpectClose({static_cast<float>(EvaluatedLoss(evaluated))}, {lines[step - 1]["val_loss"]},
                1e-6);
  };
  options.ranks = 3;
  options.resume = true;
  expect_loss_of(4, options);
  options.resume = false;
  options.checkpoint = 2;
  expect_loss_of(2, options);
  options.export_model = true;
  Must(Run(options).status());
  const std::filesystem::path exported = out.path() / "exports/step-00000002";
  CHECK(std::filesystem::exists(exported / "adapter") == with_lora);
  if (!with_lora) {
    train::Options reloaded = untrained;
    reloaded.model = exported / "model";
    expect_loss_of(2, reloaded);
  }
  options.checkpoint = 1;
  ExpectError(Run(options).status(), {"no checkpoint of step 1; it has those of 2, 3, 4"});
  CHECK(CurveOf(run) == lines);
}

TEST_CASE("--epochs chooses the steps, and the progress line has the epoch", "[cpu]") {
  const TempFolder out;
  train::Options options = FineTuningOptions("qwen2", "chat");
  options.epochs = 1.5;  // Of 23 conversations, in steps of 6.
  options.out = out.path();
  options.checkpoint_every = 100;
  const Run run(options);
  CHECK(run.Record()["options"]["steps"] == 6);
  const double norm = run.Lines().back()["grad_norm"];
  ExpectSaid(run, {"step 6/6 ", absl::StrFormat("epoch 1.57  lr 0.003  norm %.3g", norm)});
  options.resume = true;
  options.epochs = 2;
  options.global_batch = 2;
  ExpectError(Run(options).status(), {"pass --steps=11 instead"});
  CHECK(Must(train::StepsForEpochs({.global_batch = 1, .epochs = 0.1}, 30)) == 3);
}

}  // namespace
}  // namespace shard8::testing
