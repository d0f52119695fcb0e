// Runs whose recipes change at planned steps.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/train/run.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

train::Options Phased(const TempFolder& inputs, const json& config, int64_t steps) {
  train::Options options = Fp8Options("tied", inputs, config);
  options.steps = steps;
  options.seq_len = 8;
  options.global_batch = 2;
  options.microbatch_size = 1;
  options.reproducible = options.fp8_stats = true;
  return options;
}

TEST_CASE("A phase gives the bits of a run that is resumed with its recipe", "[unsanitized]") {
  const auto [first, second] = GENERATE(table<json, json>(
      {{json{{"recipe", "delayed"}}, json{{"recipe", "nvfp4"}}},
       {json{{"recipe", "mxfp4"}}, json{{"recipe", "blockwise"}}},
       {json{{"history", 3}}, json{{"history", 1}, {"stochastic_rounding", true}}}}));
  CAPTURE(first.dump(), second.dump());
  const TempFolder inputs, out;
  train::Options options = Phased(inputs, first, 2);
  options.out = out.path();
  options.checkpoint_every = 2;
  Must(Run(options).status());
  options = Phased(inputs, second, 4);
  options.out = out.path();
  options.resume = true;
  const Run resumed(options);

  json config = first;
  config["phases"] = json::array({second});
  config["phases"][0]["from_step"] = 3;
  config["phases"][0]["emulate"] = resumed.Record()["fp8"]["emulate"];
  const Run planned(Phased(inputs, config, 4));
  CHECK(CurveOf(planned) == CurveOf(resumed));
  CHECK(planned.Lines("fp8.jsonl") == resumed.Lines("fp8.jsonl"));
}

TEST_CASE("A run resumes on another mesh before, at and after each change of phase") {
  const TempFolder inputs, out;
  train::Options options = Phased(inputs, PhasedConfig(), 7);
  options.lr_schedule = "cosine";
  options.val_data = options.data;
  options.optimizer_state = "8bit";
  const Run unbroken(options);
  ExpectSaid(unbroken, {"4 delayed (weight_gradient in bf16)", "From step 2: 3 delayed",
                        "From step 3: 21 bf16"});
  options.out = out.path();
  options.resume = true;
  for (int step = 1; step < options.steps; ++step) {
    options.ranks = 1 + step % 3;
    options.replay.last_step = step;
    CHECK(absl::IsCancelled(Run(options).status()));
  }
  options.replay.last_step.reset();
  options.checkpoint_every = 7;
  const Run resumed(options);
  CHECK(CurveOf(resumed) == CurveOf(unbroken));
  CHECK(resumed.Lines("fp8.jsonl") == unbroken.Lines("fp8.jsonl"));
  const std::vector<json> lines = resumed.Lines();
  for (size_t i = 1; i < lines.size(); ++i) {
    CHECK(lines[i]["tokens"] == (i + 1) * 16);
    CHECK((lines[i]["elapsed_s"] >= lines[i - 1]["elapsed_s"] &&
           lines[i]["time"] >= lines[i - 1]["time"]));
  }
  // With nothing left to train, it validates under the last phase's recipes.
  CHECK(CurveOf(Run(options)).back() == CurveOf(unbroken).back());
}

TEST_CASE("Stochastic rounding counts the steps that a run took before it had any recipe") {
  const TempFolder inputs, out;
  train::Options options = Phased(inputs, {{"precision", "bf16"}}, 2);
  options.lr = 0;
  options.out = out.path();
  options.checkpoint_every = 2;
  Must(Run(options).status());
  options = Phased(
      inputs,
      json::parse(
          R"({"recipe": "nvfp4", "precision": "bf16", "phases": [{"from_step": 3, "precision": "fp8"}]})"),
      3);
  options.lr = 0;
  const Run unbroken(options);
  options.out = out.path();
  options.resume = true;
  CHECK(CurveOf(Run(options)).back() == CurveOf(unbroken).back());
}

TEST_CASE("fp8.jsonl lists the tensors that each step quantises, in their formats") {
  const TempFolder inputs;
  train::Options options =
      Phased(inputs, json::parse(R"({"forward": "bf16", "input_gradient": "bf16", "phases": [
      {"from_step": 3, "precision": "bf16"},
      {"from_step": 5, "precision": "fp8", "recipe": "mxfp4", "input_gradient": "recipe", "weight_gradient": "bf16"}]})"),
             5);
  const Run all(options);
  options.fp8_stats_every = 2;
  const Run thinned(options);
  std::set<std::string> seen;
  std::vector<json> expected = all.Lines("fp8.jsonl");
  std::erase_if(expected, [](const json& line) { return line["step"] == 1; });
  for (const json& line : thinned.Lines("fp8.jsonl")) {
    const std::string tensor = line["tensor"];
    seen.insert(line["step"].dump() + tensor.substr(tensor.rfind('.')) + " " +
                line["format"].get<std::string>());
    CHECK((line["snr_db"] > 10 && line["snr_db"] < 40));
  }
  CHECK(seen == std::set<std::string>{"2.input e4m3", "2.grad_output e5m2", "5.weight e2m1",
                                      "5.grad_output e2m1"});
  CHECK(thinned.Lines("fp8.jsonl") == expected);
  CHECK(CurveOf(thinned) == CurveOf(all));
}

TEST_CASE("A pipeline with a split backward and a tied head follows one rank through phases") {
  const TempFolder inputs;
  json config = PhasedConfig();
  config["phases"][0]["head"] = "fp8";
  train::Options options = Phased(inputs, config, back_end::IsSlow() ? 3 : 4);
  options.reproducible = false;
  options.ranks = 1;
  options.lr = 0;  // So that the order of a sum changes no later rounding.
  const Run alone(options);
  options.ranks = options.pipeline_ranks = 2;
  options.schedule = "zero_bubble";
  const Run piped(options);
  ExpectSameCurve(piped.Lines(), alone.Lines(), 1e-5, 1e-5);
  const auto underflows = [](const Run& run) {
    std::map<std::string, double> shares;
    for (const json& line : run.Lines("fp8.jsonl")) {
      if (line["step"] == 2) shares[line["tensor"]] = line["underflowed"];
    }
    return shares;
  };
  CHECK(underflows(piped) == underflows(alone));
}

TEST_CASE("A change of phase allocates no device memory, and ranks must agree on it") {
  const TempFolder inputs;
  train::Options options = Phased(inputs, PhasedConfig(), 4);
  const train::Job job = Must(train::Job::Load(options));
  OnRanks(2, [&](Rank& rank) {
    const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
    Must(trainer->Step(0));
    const int64_t allocations = rank.device().memory_stats().allocations;
    for (int step = 1; step < 4; ++step) Must(trainer->Step(step));
    Expect(rank.device().memory_stats().allocations == allocations);

    fsdp::ShardManager& shards = *trainer->Part().shards;
    ExpectError(shards.SetRecipePhase(-1, trainer->stream()), {"count from 0"});
    Must(shards.SetRecipePhase(99, trainer->stream()));
    Expect(shards.fp8_scaler()->products()[0].recipe.stochastic_rounding);
    {
      const fsdp::Pass pass = Must(shards.Evaluate(fsdp::UnitId(1), trainer->stream()));
      ExpectError(shards.SetRecipePhase(0, trainer->stream()), {"during a step or a pass"});
    }
    ExpectError(shards.SetRecipePhase(rank.index(), trainer->stream()), {"the recipe phase"});
  });
}

}  // namespace
}  // namespace shard8::testing
