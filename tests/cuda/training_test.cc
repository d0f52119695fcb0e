// Training on the CUDA back end against training on the CPU back end.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

using Curve = std::vector<nlohmann::json>;

// Each seed has its own weights, batches and, in simulation, order of streams.
train::Options WithRandomWeights(train::Options options) {
  options.model += "/config.json";
  options.steps = 4;
  options.global_batch = 3;
  return options;
}

// On two GPUs, and on the CPU.
std::pair<Curve, Curve> TrainOnBoth(train::Options options, int seed) {
  options.seed = seed;
  options.shuffle = true;
  const train::Job job = Must(train::Job::Load(options));
  Curve on_gpus;
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    for (int step = 0; step < options.steps; ++step) {
      const train::StepMetrics metrics = Must(trainer->Step(step));
      if (rank.index() == 0) on_gpus.push_back(nlohmann::json::parse(train::MetricsLine(metrics)));
    }
  });
  options.device = "cpu";
  return {on_gpus, Run(options).Lines()};
}

// The back ends' sums differ, so now and then a value rounds to another FP8 code, which is up to
// 25% away. The FP8 tolerances are above the worst that the next case measures.
TEST_CASE("Sharded training on two GPUs follows the CPU back end") {
  const int seed = GENERATE(range(0, 24));
  const bool fp8 = seed < 20;
  train::Options options = WithRandomWeights(FixtureOptions("even"));
  options.precision = fp8 ? "fp8" : "bf16";
  CAPTURE(seed);
  const auto [on_gpus, on_cpu] = TrainOnBoth(options, seed);
  ExpectSameCurve(on_gpus, on_cpu, fp8 ? 2e-3 : 1e-4, fp8 ? 1e-1 : 5e-3);
}

// It takes minutes, so it runs only when it is named. docs/gpu.md has its figures.
TEST_CASE("Measure how far FP8 training on GPUs is from the CPU's", "[.][measure]") {
  const bool random = GENERATE(true, false);
  const TempFolder folder;
  const std::vector<nlohmann::json> configs = Fp8Configs();
  const int seeds = random ? 500 : 300;
  double loss = 0, norm = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    train::Options options =
        Fp8Options("even", folder, configs[random ? 0 : seed % configs.size()]);
    options.steps = 3;
    const auto [on_gpus, on_cpu] = TrainOnBoth(random ? WithRandomWeights(options) : options, seed);
    for (size_t step = 0; step < on_cpu.size(); ++step) {
      const auto difference = [&](const char* key) {
        return std::abs(on_gpus[step][key].get<double>() / on_cpu[step][key].get<double>() - 1);
      };
      loss = std::max(loss, difference("loss"));
      norm = std::max(norm, difference("grad_norm"));
    }
  }
  std::cout << absl::StrFormat("%s weights, worst of %d seeds: loss %.1e, gradient norm %.1e\n",
                               random ? "Random" : "The fixture's", seeds, loss, norm);
}

}  // namespace
}  // namespace shard8::testing
