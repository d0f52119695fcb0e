#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

TEST_CASE("FP32 training matches PyTorch at any rank count") {
  const std::string name = GENERATE("odd", "even");
  train::Options options = FixtureOptions(name);
  options.ranks = GENERATE(1, 2, 3, 4);
  options.threads = options.ranks == 1 ? 3 : 1;
  CAPTURE(name, options.ranks);
  const Run run(options);
  CHECK(run.status().ok());
  ExpectSameCurve(run.Lines(), FixtureSteps(name), 1e-4, 1e-4);
}

// The matrices are 30 x 21, 10 x 21, 21 x 30, 29 x 21 and 21 x 29.
TEST_CASE("Muon follows PyTorch's, on tall and wide matrices that are cut in mid-row") {
  train::Options options = FixtureOptions("odd", "muon");
  options.optimizer = "muon";
  options.ranks = GENERATE(1, 3, 4);
  options.replicas = options.ranks == 4 ? 2 : 1;
  CAPTURE(options.ranks);
  const auto largest_gap = [&] {
    const std::vector<nlohmann::json> lines = Run(options).Lines(),
                                      expected = FixtureSteps("odd", "muon");
    REQUIRE(lines.size() == expected.size());
    double gap = 0;
    for (size_t i = 0; i < lines.size(); ++i) {
      gap = std::max(gap,
                     std::abs(lines[i]["loss"].get<double>() - expected[i]["loss"].get<double>()));
    }
    return gap;
  };
  CHECK(largest_gap() < 2e-3);
  if (options.ranks != 3) return;
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(3, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Expect(rank.index() != 1 ||
           std::ranges::any_of(trainer->shards().params(), [](const fsdp::ParamShard& param) {
             return param.spec->group == models::kMatrixGroup &&
                    param.offset % param.spec->shape[1] != 0;
           }));
  });
  options.optimizer = "adamw";
  CHECK(largest_gap() > 2e-2);
}

TEST_CASE("Tied and frozen weights, and hybrid sharding, match PyTorch") {
  const std::string name = GENERATE("tied", "frozen");
  const auto [ranks, replicas] =
      GENERATE(std::pair(1, 1), std::pair(3, 1), std::pair(4, 2), std::pair(2, 2));
  train::Options options = FixtureOptions(name);
  options.ranks = ranks;
  options.replicas = replicas;
  options.reshard_after_forward = ranks != 3;
  options.recompute = ranks == 2;
  CAPTURE(name, ranks, replicas);
  ExpectSameCurve(Run(options).Lines(), FixtureSteps(name), 1e-4, 1e-4);
}

TEST_CASE("Reducing once per step matches PyTorch, and a BF16 wire stays near it") {
  train::Options options = FixtureOptions("tied");
  options.reduce = "once_per_step";
  ExpectSameCurve(Run(options).Lines(), FixtureSteps("tied"), 1e-4, 1e-4);
  options.reduce = GENERATE("every_microbatch", "once_per_step");
  options.reduce_dtype = "bf16";
  const std::vector<nlohmann::json> lines = Run(options).Lines();
  ExpectSameCurve(lines, FixtureSteps("tied"), 2e-3, 2e-2);
  CHECK_THROWS(ExpectSameCurve(lines, FixtureSteps("tied"), 1, 1e-5));
}

TEST_CASE("Llama 3's RoPE scaling matches PyTorch, and the fixture notices each of its settings") {
  train::Options options = FixtureOptions("llama3");
  ExpectSameCurve(Run(options).Lines(), FixtureSteps("llama3"), 1e-4, 1e-4);

  const std::filesystem::path fixture = options.model;
  const TempFolder folder;
  folder.Write("model.safetensors", ReadFile(fixture / "model.safetensors"));
  options.model = folder.path();
  options.steps = 1;
  for (const char* setting :
       {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}) {
    auto config = nlohmann::json::parse(ReadFile(fixture / "config.json"));
    nlohmann::json& value = config["rope_parameters"][setting];
    value = 1.5 * value.get<double>();
    folder.Write("config.json", config.dump());
    CAPTURE(setting);
    const std::vector<nlohmann::json> lines = Run(options).Lines();
    CHECK_THROWS(ExpectSameCurve(lines, {FixtureSteps("llama3")[0]}, 1e-4, 1e-4));
  }
}

TEST_CASE("The fixtures notice weight decay, clipping, and AdamW's betas and epsilon", "[cpu]") {
  train::Options options = FixtureOptions("odd");
  const auto flag = GENERATE(&train::Options::weight_decay, &train::Options::clip_norm,
                             &train::Options::adam_beta1, &train::Options::adam_beta2,
                             &train::Options::adam_epsilon);
  options.*flag = flag == &train::Options::adam_epsilon ? 1e-4 : 0;
  const std::vector<nlohmann::json> lines = Run(options).Lines();
  CHECK_THROWS(ExpectSameCurve(lines, FixtureSteps("odd"), 1e-4, 1e-4));
}

// BF16 keeps 8 bits of each value; E4M3 keeps 4, and E5M2 keeps 3.
TEST_CASE("BF16 and FP8 training stay near PyTorch's FP32, and do round") {
  const std::string name = GENERATE("odd", "even");
  train::Options options = FixtureOptions(name);
  options.precision = GENERATE("bf16", "fp8");
  CAPTURE(name, options.precision);
  const std::vector<nlohmann::json> lines = Run(options).Lines();
  const bool in_fp8 = options.precision == "fp8" && name == "even";
  ExpectSameCurve(lines, FixtureSteps(name), in_fp8 ? 2e-2 : 2e-3, in_fp8 ? 2e-1 : 2e-2);
  CHECK_THROWS(ExpectSameCurve(lines, FixtureSteps(name), 1, in_fp8 ? 1e-2 : 1e-4));
}

TEST_CASE("After the first step, training allocates no device memory") {
  train::Options options = FixtureOptions("even");
  options.precision = GENERATE("fp32", "fp8");
  options.global_batch = 3;
  options.fp8_stats = options.precision == "fp8";
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    const int64_t allocations = rank.device().memory_stats().allocations;
    for (int step = 1; step < 4; ++step) Must(trainer->Step(step));
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

}  // namespace
}  // namespace shard8::testing
