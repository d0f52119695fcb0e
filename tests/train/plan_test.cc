#include <algorithm>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/rank_trainer.h"
#include "tools/train/run_plan.h"

namespace shard8::testing {
namespace {

TEST_CASE("A plan is within 2% of the allocator's peak, and of the bytes that are sent") {
  const TempFolder folder;
  const int variant = GENERATE(range(0, 8));
  train::Options options = FixtureOptions("even");
  options.model = folder.Write("config.json",
                               R"({"vocab_size": 128, "hidden_size": 64, "intermediate_size": 160,
                         "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
                         "tie_word_embeddings": )" +
                                   std::string(variant % 2 == 1 ? "true}" : "false}"));
  options.precision = std::vector<std::string>{"fp32", "bf16", "fp8"}[variant % 3];
  if (variant >= 5) {
    options.precision = "fp8";
    options.fp8_config = Fp8Options("even", folder, Fp8Configs()[variant - 2]).fp8_config;
  }
  options.seq_len = 40;
  options.ranks = 2;
  options.global_batch = 3;
  options.reshard_after_forward = variant != 1;
  options.recompute = options.reproducible = variant == 2 || variant == 7;
  options.replicas = variant == 3 ? 2 : 1;
  options.freeze = variant == 4 ? R"(embed|layers\.0|mlp)" : "";
  CAPTURE(variant);
  const train::RunPlan plan = Must(train::PlanRun(options));
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(options.ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    const auto as_floats = [](int64_t bytes) { return Floats{static_cast<float>(bytes)}; };
    ExpectClose(as_floats(plan.memory_bytes()), as_floats(rank.device().memory_stats().peak_bytes),
                0.02);
    if (options.replicas > 1) return;  // Its traffic is on groups of the trainer's own.
    ExpectClose(as_floats(plan.wire_bytes()), as_floats(rank.ranks().traffic().bytes_sent), 0.02);
  });
}

TEST_CASE("The plan of a pipeline is that of its largest rank", "[cpu]") {
  train::Options options = FixtureOptions("tied");
  options.schedule = GENERATE("gpipe", "interleaved", "zero_bubble");
  options.recompute = GENERATE(false, true);
  options.ranks = 4;
  options.pipeline_ranks = 2;
  options.seq_len = 96;
  options.microbatch_size = 4;
  options.global_batch = 24;
  const train::Job job = Must(train::Job::Load(options));
  Floats peaks(options.ranks);
  OnRanks(options.ranks, [&](Rank& rank) {
    Must(Must(train::RankTrainer::Create(job, rank.ranks()))->Step(0));
    peaks[rank.index()] = static_cast<float>(rank.device().memory_stats().peak_bytes);
  });
  ExpectClose({static_cast<float>(Must(train::PlanRun(options)).memory_bytes())},
              {std::ranges::max(peaks)}, 0.02);
}

TEST_CASE("A job is refused with its plan's figures just when it would not fit") {
  train::Options options = FixtureOptions("even");
  options.ranks = 1;
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(1, [&](Rank& rank) {
    Must(Must(train::RankTrainer::Create(job, rank.ranks()))->Step(0));
    const int64_t peak = rank.device().memory_stats().peak_bytes;
    Must(train::CheckMemory(job, peak + peak / 50));
    ExpectError(train::CheckMemory(job, peak - peak / 50), {"out of memory"});
    train::Job saving = job;
    saving.options.checkpoint_every = 1;
    Expect(train::CheckMemory(saving, peak + peak / 50).ok() == (options.device != "cpu"));
  });

  // Llama 3 70B, whose master weights take four bytes each.
  const TempFolder folder;
  options.ranks = 2;
  options.model = folder.Write("config.json", R"({"vocab_size": 128256, "hidden_size": 8192,
      "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
      "num_key_value_heads": 8})");
  ExpectError(train::CheckMemory(Must(train::Job::Load(options)), int64_t{80} << 30),
              {"70553706496 parameters", "has 81920.0 MiB", "master weights       134570.5 MiB"});
}

TEST_CASE("A plan answers for a 405B-parameter Llama on 16,384 ranks") {
  const TempFolder folder;
  const train::RunPlan plan = Must(train::PlanRun(
      {.model = folder.Write("config.json", R"({"vocab_size": 128256, "hidden_size": 16384,
           "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128,
           "num_key_value_heads": 8})"),
       .device = "cuda",
       .ranks = 16384,
       .seq_len = 8192,
       .microbatch_size = 1,
       .global_batch = 16384}));
  CHECK(plan.parameters == 405'853'388'800);
  const auto json = nlohmann::json::parse(train::AsJson(plan));
  ExpectClose({json["memory_bytes"]["master_weights"]}, {405.85e9F * 4 / 16384}, 0.005);
  ExpectClose({json["wire_bytes"]["reductions"]}, {405.85e9F * 4}, 0.005);
  CHECK(train::AsTable(plan).find("optimizer state") != std::string::npos);
  ExpectError(train::PlanRun({.ranks = 6, .replicas = 4}).status(), {"multiple of --replicas"});
}

}  // namespace
}  // namespace shard8::testing
