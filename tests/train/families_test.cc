// Llama's relatives, against what `transformers` gets from models that it saved.

#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "models/hugging_face/config.h"
#include "tests/train/run.h"
#include "tools/train/job/job.h"

namespace shard8::testing {
namespace {

TEST_CASE("Each family matches transformers on 1 and 3 ranks") {
  const std::string name = GENERATE("mistral", "qwen2", "qwen3", "smollm3");
  train::Options options = FixtureOptions(name);
  options.ranks = GENERATE(1, 3);
  options.recompute = options.ranks == 3;
  CAPTURE(name, options.ranks);
  ExpectSameCurve(Run(options).Lines(), FixtureSteps(name), 1e-4, 1e-4);
}

TEST_CASE("Biases, norms of heads and layers without RoPE match in a split backward pass") {
  const std::string name = GENERATE("qwen2", "qwen3", "smollm3");
  train::Options options = FixtureOptions(name);
  options.pipeline_ranks = 2;
  options.schedule = "zero_bubble";
  CAPTURE(name);
  ExpectSameCurve(Run(options).Lines(), FixtureSteps(name), 1e-4, 1e-4);
}

// The tolerances are those of Llama's test, and so are the 192 tokens of a step.
TEST_CASE("Each family stays near FP32 in BF16 and FP8", "[unsanitized]") {
  const std::string name = GENERATE("qwen2", "qwen3", "smollm3");
  train::Options options = FixtureOptions(name);
  options.microbatch_size = 8;
  options.global_batch = 16;
  CAPTURE(name);
  const std::vector<nlohmann::json> exact = Run(options).Lines();
  options.precision = "bf16";
  ExpectSameCurve(Run(options).Lines(), exact, 2e-3, 2e-2);
  options.precision = "fp8";
  ExpectSameCurve(Run(options).Lines(), exact, 2e-2, 2e-1);
}

TEST_CASE("A family's export has its config, all its parameters, and the trained loss") {
  const std::string name = GENERATE("mistral", "qwen2", "qwen3", "smollm3");
  CAPTURE(name);
  const TempFolder out;
  train::Options options = FixtureOptions(name);
  options.steps = 1;
  options.eval_sequences = 2;
  train::Options exported = options;
  options.out = out.path();
  options.val_data = options.data;
  options.export_model = true;
  const float trained = Run(options).Lines().back()["val_loss"];
  exported.model = out.path() / "model";
  ExpectClose({static_cast<float>(EvaluatedLoss(exported))}, {trained}, 1e-6);

  const train::Model model = Must(train::Model::Load(exported, /*read_weights=*/false));
  CHECK(model.config == Must(models::ReadConfig(options.model + "/config.json")));
  int64_t parameters = 0;
  for (const fsdp::UnitSpec& unit : model.units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      parameters += param.shape[0] * (param.shape.size() == 2 ? param.shape[1] : 1);
    }
  }
  CHECK(model.config.parameter_count() == parameters);
}

TEST_CASE("A sliding window that would act is refused by name", "[cpu]") {
  train::Options options = FixtureOptions("mistral");
  ++options.seq_len;
  ExpectError(Run(options).status(), {"sliding_window of 12", "lower --seq_len to 12"});
}

}  // namespace
}  // namespace shard8::testing
