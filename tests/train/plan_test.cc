#include <algorithm>
#include <set>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/rank_trainer.h"
#include "tools/train/run_plan.h"

namespace shard8::testing {
namespace {

// cuBLASLt's workspace, which would hide any error in the plan of a small model.
int64_t FixedBytes() { return back_end::DeviceFlag() == "cuda" ? 32 << 20 : 0; }

void ExpectNear(int64_t planned, int64_t measured, double tolerance,
                Where where = Where::current()) {
  ExpectClose({static_cast<float>(planned)}, {static_cast<float>(measured)}, tolerance, where);
}

// Over each of the mesh's groups once.
int64_t BytesSent(const comm::Mesh& mesh) {
  int64_t bytes = 0;
  for (const comm::Communicator* group :
       std::set{mesh.shard, mesh.replicate, mesh.data, mesh.pipeline, mesh.world}) {
    if (group != nullptr) bytes += group->traffic().bytes_sent;
  }
  return bytes;
}

TEST_CASE(
    "A plan matches the allocator's peak, each purpose's share, and the bytes that are sent") {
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
  options.seq_len = back_end::IsSlow() ? 12 : 40;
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
    const MemoryStats memory = rank.device().memory_stats();
    ExpectNear(plan.memory_bytes() - FixedBytes(), memory.peak_bytes - FixedBytes(), 0.01);
    for (int purpose = 0; purpose < kPurposeCount; ++purpose) {
      // The plan leaves out a few KiB of small buffers there, which the total allows for.
      if (purpose == static_cast<int>(Purpose::kWorkspace)) continue;
      ExpectNear(plan.rank.memory_bytes[purpose], memory.bytes_by_purpose[purpose], 0.02);
    }
    ExpectNear(plan.wire_bytes(), BytesSent(trainer->shards().mesh()), 0.01);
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
    const int64_t margin = (peak - FixedBytes()) / 50;
    Must(train::CheckMemory(job, peak + margin));
    ExpectError(train::CheckMemory(job, peak - margin), {"out of memory"});
    train::Job saving = job;
    saving.options.checkpoint_every = 1;
    Expect(train::CheckMemory(saving, peak + margin).ok() == (options.device != "cpu"));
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
