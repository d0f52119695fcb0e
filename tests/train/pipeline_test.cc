// The trainer under pipeline schedules, against the same run without one.

#include <map>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "pipeline/generators.h"
#include "tests/support/back_end.h"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

bool InFull() { return !back_end::IsSlow(); }

// Five layers, which no pipeline here divides evenly.
train::Options Plain(const TempFolder& folder, bool tied = false) {
  train::Options options = FixtureOptions("even");
  json config = json::parse(ReadFile(options.model + "/config.json"));
  config["num_hidden_layers"] = 5;
  config["tie_word_embeddings"] = tied;
  options.model = folder.Write("config.json", config.dump());
  options.ranks = 1;
  options.steps = InFull() ? 5 : 2;
  options.seq_len = 16;
  options.microbatch_size = 1;
  options.global_batch = InFull() ? 7 : 3;
  options.clip_norm = 0.1;
  return options;
}

train::Options Piped(train::Options options, std::string_view schedule, int pipeline_ranks,
                     int width = 1) {
  options.schedule = schedule;
  options.pipeline_ranks = pipeline_ranks;
  options.ranks = pipeline_ranks * width;
  return options;
}

void ExpectFp8Like(const std::vector<json>& actual, const std::vector<json>& expected) {
  ExpectSameCurve({actual.front()}, {expected.front()}, 1e-5, 1e-5);
  ExpectSameCurve(actual, expected, 1e-3, 1e-2);
}

// The two runs' gradients differ in their last bits, so now and then a value rounds the other way.
TEST_CASE(
    "A pipeline with replicas and a tied table follows one rank under the optimizer's flags") {
  const TempFolder folder;
  train::Options options = Plain(folder, /*tied=*/true);
  static_cast<train::OptimizerOptions&>(options) = OptimizerModes(options).back();
  options.freeze = "1.mlp.up";
  options.precision = "fp8";
  options.steps = 3;
  train::Options piped = Piped(options, "1f1b", 2, InFull() ? 4 : 2);
  piped.replicas = 2;
  const std::vector<json> offloaded = Run(piped).Lines();
  ExpectFp8Like(offloaded, Run(options).Lines());
  piped.offload = "none";
  ExpectSameCurve(Run(piped).Lines(), offloaded, 0, 0);
}

TEST_CASE("Every generator trains to the unpipelined loss and norm") {
  const TempFolder folder;
  train::Options options = Plain(folder, /*tied=*/GENERATE(false, true));
  const std::vector<json> wide = Run(options).Lines();
  train::Options narrow = options;
  narrow.precision = "fp8";
  narrow.steps = 3;
  const std::vector<json> fp8 = InFull() ? Run(narrow).Lines() : std::vector<json>();
  for (const std::string_view name : pipeline::kScheduleNames) {
    for (int shards = InFull() ? 1 : 2; shards <= 2; ++shards) {
      CAPTURE(name, shards);
      ExpectSameCurve(Run(Piped(options, name, 2, shards)).Lines(), wide, 1e-5, 1e-5);
      if (InFull()) ExpectFp8Like(Run(Piped(narrow, name, 2, shards)).Lines(), fp8);
    }
  }
}

// One of the two pipelines has no microbatch in the last round.
TEST_CASE(
    "Every generator trains to the unpipelined loss and norm when it reduces every microbatch",
    "[unsanitized]") {
  const TempFolder folder;
  train::Options options = Plain(folder, /*tied=*/GENERATE(false, true));
  options.reduce = "every_microbatch";
  options.precision = GENERATE("fp32", "fp8");
  options.steps = InFull() ? 3 : 2;
  const std::vector<json> plain = Run(options).Lines();
  for (const std::string_view name : pipeline::kScheduleNames) {
    CAPTURE(name, options.precision);
    const std::vector<json> piped = Run(Piped(options, name, 2, 2)).Lines();
    if (options.precision == "fp8") {
      ExpectFp8Like(piped, plain);
    } else {
      ExpectSameCurve(piped, plain, 1e-5, 1e-5);
    }
  }
}

TEST_CASE("A V with replicas and a tied table reduces every microbatch while a pipeline idles") {
  const TempFolder folder;
  train::Options options = Plain(folder, /*tied=*/true);
  options.reduce = "every_microbatch";
  options.global_batch = InFull() ? 7 : 3;
  train::Options piped = Piped(options, folder.Write("vee.csv", kVee), 2, InFull() ? 4 : 2);
  piped.replicas = 2;
  ExpectSameCurve(Run(piped).Lines(), Run(options).Lines(), 1e-5, 1e-5);
}

TEST_CASE("FP8 under 1F1B and zero-bubble records the amaxes of all stages") {
  const TempFolder folder;
  train::Options options = Plain(folder);
  options.precision = "fp8";
  options.fp8_stats = true;
  options.steps = InFull() ? 3 : 2;
  const auto first_amaxes = [](const Run& run) {
    std::map<std::string, json> amaxes;
    for (json line : run.Lines("fp8.jsonl")) {
      if (line["step"] == 1) amaxes[line["tensor"]] = {line["amax"], line["underflowed"]};
    }
    return amaxes;
  };
  const Run plain(options);
  for (const std::string_view name : {"1f1b", "zero_bubble"}) {
    const Run piped(Piped(options, name, 2, 2));
    ExpectFp8Like(piped.Lines(), plain.Lines());
    CHECK(first_amaxes(piped).size() == 5 * 7 * 3);
    CHECK((first_amaxes(piped) == first_amaxes(plain)));
  }
}

TEST_CASE("Splitting a backward changes no bit, under any recipe", "[cpu][unsanitized]") {
  const TempFolder folder;
  for (const json& config : Fp8Configs()) {
    CAPTURE(config.dump());
    train::Options options = Fp8Options("even", folder, config);
    options.steps = 2;
    const std::vector<json> split = Run(Piped(options, "zero_bubble", 2)).Lines();
    ExpectSameCurve(split, Run(Piped(options, "1f1b", 2)).Lines(), 0, 0);
    ExpectFp8Like(split, Run(options).Lines());
  }
}

TEST_CASE("Freezing, recomputing, replicas, validation and odd placements keep the result",
          "[cpu]") {
  const TempFolder folder;
  const bool tied = GENERATE(false, true);
  train::Options options = Plain(folder, tied);
  options.freeze = GENERATE("", "embed|layers.[012]", "norm|q_proj|layers.3");
  options.reduce = GENERATE("once_per_step", "every_microbatch");
  const bool is_sample = options.freeze.starts_with(tied ? "norm" : "embed") &&
                         tied == (options.reduce == "once_per_step");
  if (kSanitized && !is_sample) return;
  options.steps = InFull() ? 3 : 2;
  options.global_batch = 3;
  options.val_data = options.data;
  const Run plain(options);
  std::vector<train::Options> variants = {Piped(options, folder.Write("vee.csv", kVee), 2, 2),
                                          Piped(options, "zero_bubble", 1),
                                          Piped(options, "zero_bubble", 7),
                                          Piped(options, "interleaved", 3),
                                          Piped(options, "zero_bubble", 2, 4),
                                          Piped(options, "zero_bubble", 3),
                                          Piped(options, "1f1b", 2, 2)};
  variants[4].replicas = 2;
  variants[5].recompute = true;
  for (const train::Options& variant : variants) {
    CAPTURE(options.freeze, *options.reduce, variant.schedule, variant.ranks);
    const Run piped(variant);
    ExpectSameCurve(piped.Lines(), plain.Lines(), 1e-5, 1e-5);
    ExpectClose({piped.Lines().back()["val_loss"]}, {plain.Lines().back()["val_loss"]}, 1e-5);
    const auto sample = [](const Run& run) {
      return run.console().substr(run.console().find("Sample:"));
    };
    CHECK(sample(piped) == sample(plain));
  }
}

TEST_CASE("Checkpoints and exports move between pipeline layouts") {
  const TempFolder folder, out;
  train::Options options = Plain(folder, /*tied=*/true);
  options.precision = GENERATE("fp32", "fp8");
  options.steps = 3;
  const std::vector<json> unbroken = Run(options).Lines();
  options.out = out.path();
  options.resume = true;
  options.checkpoint_every = 1;
  options.export_model = true;
  std::vector<train::Options> legs = {Piped(options, "1f1b", 2, 2), options,
                                      Piped(options, "zero_bubble", 3)};
  for (int leg = 0; leg < 3; ++leg) {
    legs[leg].steps = leg + 1;
    Must(Run(legs[leg]).status());
  }
  const bool wide = options.precision == "fp32";
  const std::string exported = ReadFile(out.path() / "model/model.safetensors");
  options.ranks = 2;
  const Run whole(options);  // It has no step left, and exports again.
  ExpectSameCurve(whole.Lines(), unbroken, wide ? 1e-5 : 1e-3, wide ? 1e-5 : 1e-2);
  CHECK((ReadFile(out.path() / "model/model.safetensors") == exported));
}

TEST_CASE("A pipeline that cannot run is refused, with the flag to change", "[cpu]") {
  const TempFolder folder;
  const train::Options plain = Plain(folder);
  const std::string vee = folder.Write("vee.csv", kVee);
  ExpectError(Run(Piped(plain, vee, 2)).status(), {"2 microbatches", "--global_batch=2"});
  ExpectError(Run(Piped(plain, vee, 1)).status(), {"--pipeline_ranks=2"});
  ExpectError(Run(Piped(plain, "interleaved", 4)).status(), {"from 1 to 7 stages, not 8"});
  ExpectError(Run(Piped(plain, "1f2b", 2)).status(), {"--schedule", "1f2b"});
  train::Options options = Piped(plain, "", 2);
  options.ranks = 3;
  ExpectError(Run(options).status(), {"--ranks (3) must be a multiple of --pipeline_ranks (2)"});
  options.ranks = 2;
  options.reproducible = true;
  ExpectError(Run(options).status(), {"--reproducible", "pipeline"});
}

TEST_CASE("Each stage of a pipeline names its own tensors whose scales do not suit them") {
  const TempFolder folder;
  train::Options options = Fp8Options("even", folder, nlohmann::json::parse(R"({"recipe": "current",
      "layers": [{"match": "1.mlp.up", "input": {"margin": 20}},
                 {"match": "0.mlp.up", "weight": {"margin": -4}}]})"));
  options.pipeline_ranks = 2;
  options.steps = 5;
  options.seq_len = 4;
  options.global_batch = options.microbatch_size = 1;
  ExpectSaid(Run(options), {"max_headroom:\n  model.layers.1.mlp.up_proj.input\n",
                            "higher margin:\n  model.layers.0.mlp.up_proj.weight\n"});
}

}  // namespace
}  // namespace shard8::testing
