#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

// Every loss, gradient norm and amax, and the bits of every final weight.
struct Outcome {
  std::vector<double> metrics;
  std::map<std::string, std::vector<uint8_t>> weights;

  friend bool operator==(const Outcome&, const Outcome&) = default;
};

Outcome Train(const train::Options& options, int ranks, bool fuse_casts = true) {
  train::Job job = Must(train::Job::Load(options));
  job.model.options.fuse_casts = fuse_casts;
  job.model.options.head_chunk = 11;  // So that a microbatch has more than one.
  Outcome outcome;
  std::mutex mutex;
  OnRanks(ranks, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    for (int step = 0; step < (back_end::IsSlow() ? 2 : 3); ++step) {
      const train::StepMetrics metrics = Must(trainer->Step(step));
      Expect(!metrics.skipped);
      if (rank.index() == 0) {
        outcome.metrics.insert(outcome.metrics.end(), {metrics.loss, metrics.grad_norm});
        for (const fp8::SlotReport& report : metrics.fp8) outcome.metrics.push_back(report.amax);
      }
    }
    Must(trainer->NextLogits({0}));  // Waits for the optimizer.
    for (const fsdp::ParamShard& param : trainer->shards().params()) {
      const std::vector<uint8_t> slice = rank.GetRaw<uint8_t>(param.weights);
      const int64_t offset = param.offset * SizeOf(param.weights.dtype);
      const std::lock_guard lock(mutex);
      std::vector<uint8_t>& whole = outcome.weights[param.spec->name];
      whole.resize(std::max(whole.size(), offset + slice.size()));
      std::ranges::copy(slice, whole.begin() + offset);
    }
  });
  return outcome;
}

// Five microbatches are uneven on 2, 3 and 4 ranks, and leave three of 8 ranks with none.
TEST_CASE("Reproducible mode gives the same bits at any rank count") {
  const std::string name = GENERATE("tied", "frozen");
  train::Options options = FixtureOptions(name);
  options.precision = GENERATE("fp32", "bf16", "fp8");
  // The next test has the tied model in FP8.
  if (back_end::IsSlow() && (name == "frozen") != (options.precision == "fp8")) return;
  options.reproducible = true;
  const Outcome alone = Train(options, 1);
  for (const int ranks : {2, 3, 4, 8}) {
    CAPTURE(name, options.precision, ranks);
    options.recompute = ranks % 4 == 0;
    CHECK((Train(options, ranks) == alone));
  }
}

TEST_CASE("Reproducible mode holds under every recipe, and with stochastic rounding",
          "[unsanitized]") {
  const TempFolder folder;
  const nlohmann::json config = GENERATE(from_range(Fp8Configs()));
  CAPTURE(config.dump());
  train::Options options = Fp8Options("tied", folder, config);
  options.reproducible = true;
  const Outcome alone = Train(options, 1);
  CHECK((Train(options, 2) == alone));
  options.recompute = true;
  CHECK((Train(options, 3) == alone));
}

TEST_CASE("Reproducible mode holds on 1, 3 and 5 ranks under each of the optimizer's flags",
          "[unsanitized]") {
  const int mode = GENERATE(range(0, static_cast<int>(OptimizerModes({}).size())));
  CAPTURE(mode);
  // The first has shards that would cut blocks of 256, and the second FP8 and frozen weights.
  train::Options options = FixtureOptions(mode % 2 == 1 ? "odd" : "frozen");
  if (mode % 2 == 0) options.precision = "fp8";
  options.seq_len = 9;
  static_cast<train::OptimizerOptions&>(options) = OptimizerModes(options)[mode];
  options.reproducible = true;
  const Outcome alone = Train(options, 1);
  CHECK((Train(options, 3) == alone));
  CHECK((Train(options, 5) == alone));
}

TEST_CASE("Offload changes no bit of a run, under every recipe") {
  const TempFolder folder;
  const size_t recipe = GENERATE(range<size_t>(0, Fp8Configs().size()));
  CAPTURE(recipe);
  train::Options options = Fp8Options("even", folder, Fp8Configs()[recipe]);
  options.global_batch = 2;
  options.freeze = recipe % 2 == 0 ? "" : "up_proj";
  options.master_dtype = recipe % 3 == 1 ? "bf16" : "fp32";
  options.optimizer = recipe == 5 ? "muon" : "adamw";
  options.fp8_stats = true;
  const Outcome on_device = Train(options, 2);
  options.offload = "optimizer";
  CHECK((Train(options, 2) == on_device));
}

TEST_CASE(
    "Reproducible mode matches PyTorch, and without it the bits do depend on the rank count") {
  train::Options options = FixtureOptions("odd");
  CHECK((Train(options, 1) != Train(options, 3)));
  options.reproducible = true;
  CHECK((Train(options, 1) == Train(options, 3)));
  ExpectSameCurve(Run(options).Lines(), FixtureSteps("odd"), 1e-4, 1e-4);
  options.replicas = 2;
  ExpectError(Run(options).status(), {"reproducible mode refuses replicas"});
  options.replicas = 1;
  options.tune_products = true;
  ExpectError(Run(options).status(), {"--reproducible refuses --tune_products"});
}

TEST_CASE("Kernels that cast their own results change no bit of a run") {
  if (back_end::DeviceFlag() == "cpu") SKIP("A CPU's kernels cast nothing.");
  const TempFolder folder;
  const nlohmann::json config = GENERATE(values<nlohmann::json>(
      {{{"head", "fp8"}, {"stochastic_rounding", true}}, Fp8Configs().back()}));
  train::Options options = Fp8Options("tied", folder, config);
  options.reproducible = true;
  CHECK((Train(options, 1) == Train(options, 1, /*fuse_casts=*/false)));
}

TEST_CASE("Families, conversations and LoRA keep their bits over ranks, fusion and recomputation") {
  const std::string name = GENERATE("qwen2", "qwen3", "smollm3");
  CAPTURE(name);
  train::Options options = name == "qwen2" ? FineTuningOptions(name, "lora") : FixtureOptions(name);
  options.precision = "fp8";
  options.reproducible = true;
  const Outcome alone = Train(options, 1);
  options.recompute = true;
  CHECK((Train(options, 2, /*fuse_casts=*/false) == alone));
}

TEST_CASE("Recomputation gives the same bits as keeping the activations") {
  train::Options options = FixtureOptions("tied");
  options.precision = GENERATE("fp32", "fp8");
  const Outcome kept = Train(options, 2);
  options.recompute = true;
  CHECK((Train(options, 2) == kept));
}

}  // namespace
}  // namespace shard8::testing
