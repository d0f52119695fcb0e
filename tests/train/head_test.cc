// The head in chunks of tokens, and in FP8.

#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"
#include "tools/train/step/run_plan.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

TEST_CASE("A head in chunks that divide nothing matches PyTorch, in training and in evaluation") {
  const std::string name = GENERATE("odd", "tied");
  train::Options options = FixtureOptions(name);
  options.ranks = 1;
  train::Job job = Must(train::Job::Load(options));
  job.model.options.head_chunk = 7;
  OnRanks(1, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    const std::vector<json> expected = FixtureSteps(name);
    ExpectClose({static_cast<float>(Must(trainer->EvaluateBefore(1, options.global_batch)).loss)},
                {expected[0]["loss"]}, 1e-4);
    std::vector<json> steps(options.steps);
    for (int step = 0; step < options.steps; ++step) {
      steps[step] = json::parse(train::MetricsLine(Must(trainer->Step(step))));
    }
    ExpectSameCurve(steps, expected, 1e-4, 1e-4);
  });
}

TEST_CASE("Memory does not grow with the tokens times the vocabulary") {
  const TempFolder folder;
  train::Options options = FixtureOptions("even");
  options.ranks = options.microbatch_size = options.global_batch = 1;
  const auto growth_with_tokens = [&](int vocab_size) {
    json config = json::parse(ReadFile(FixtureOptions("even").model + "/config.json"));
    config["vocab_size"] = vocab_size;
    options.model = folder.Write("config.json", config.dump());
    options.seq_len = 4096;
    const int64_t shorter = Must(train::PlanRun(options)).memory_bytes();
    options.seq_len = 8192;
    return Must(train::PlanRun(options)).memory_bytes() - shorter;
  };
  CHECK(growth_with_tokens(1 << 16) == growth_with_tokens(1 << 15));
}

train::Options WithFp8Head(std::string_view name, const TempFolder& folder) {
  train::Options options = Fp8Options(name, folder, {{"head", "fp8"}});
  options.steps = 3;
  return options;
}

TEST_CASE("An FP8 head stays near PyTorch's FP32, and has slots of its own") {
  const std::string name = GENERATE("even", "tied");
  const TempFolder folder;
  train::Options options = WithFp8Head(name, folder);
  options.fp8_stats = true;
  const Run run(options);
  std::vector<json> expected = FixtureSteps(name);
  expected.resize(options.steps);
  ExpectSameCurve(run.Lines(), expected, 2e-2, 2e-1);
  CHECK(run.Record()["fp8"]["head"] == "fp8");
  CHECK(run.Record()["products"]["lm_head"] == "fp8");
  ExpectSaid(run, {"The head: delayed"});
  int slots = 0;
  for (const json& line : run.Lines("fp8.jsonl")) {
    const std::string tensor = line["tensor"];
    slots += !tensor.starts_with("model.layers.") && line["amax"] > 0 ? 1 : 0;
  }
  CHECK(slots == 3 * options.steps);
}

TEST_CASE("An FP8 head trains alike in a pipeline, and resumes there", "[unsanitized]") {
  const TempFolder folder, out;
  train::Options options = WithFp8Head(GENERATE("even", "tied"), folder);
  options.ranks = 1;
  const std::vector<json> unbroken = Run(options).Lines();
  options.out = out.path();
  options.resume = true;
  options.checkpoint_every = 1;
  train::Options piped = options;
  piped.ranks = piped.pipeline_ranks = 2;
  piped.schedule = "zero_bubble";
  for (train::Options* leg : {&piped, &options, &piped}) {
    leg->steps = std::ssize(CheckpointsIn(out)) == 0 ? 1 : CheckpointsIn(out).back() + 1;
    Must(Run(*leg).status());
  }
  ExpectSameCurve(Run(options).Lines(), unbroken, 1e-3, 1e-2);
}

// The two sequences are the same, so only the head's rounding can tell them apart.
TEST_CASE("Stochastic rounding draws anew for each chunk of the head") {
  const TempFolder folder;
  const auto norm = [&](bool stochastic, int sequences) {
    json config = json::parse(R"({"layers": [{"match": "layers", "precision": "bf16"}]})");
    config.update({{"head", "fp8"}, {"stochastic_rounding", stochastic}});
    train::Options options = Fp8Options("tied", folder, config);
    options.data = folder.Write("one.txt", ReadFile(options.data).substr(0, options.seq_len + 1));
    options.ranks = 1;
    options.global_batch = options.microbatch_size = sequences;
    train::Job job = Must(train::Job::Load(options));
    job.model.options.head_chunk = options.seq_len;
    float result = 0;
    OnRanks(1, [&](Rank& rank) {
      result = Must(Must(train::RankTrainer::Create(job, rank.ranks()))->Step(0)).grad_norm;
    });
    return Floats{result};
  };
  ExpectClose(norm(false, 2), norm(false, 1), 1e-5);
  CHECK_THROWS(ExpectClose(norm(true, 2), norm(true, 1), 1e-4));
}

TEST_CASE("An FP8 head that cannot run is refused", "[cpu]") {
  const TempFolder folder;
  ExpectError(Run(WithFp8Head("odd", folder)).status(), {"an fp8 head needs", "multiples of 16"});
  ExpectError(Run(Fp8Options("even", folder, {{"head", true}})).status(), {"head", "fp8 or bf16"});
}

}  // namespace
}  // namespace shard8::testing
