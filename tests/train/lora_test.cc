// LoRA, against what PEFT gets from the same adapters.

#include <algorithm>
#include <cmath>
#include <filesystem>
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

// "qwen2" has an adapter in every layer, and "even" two in its last block, with `use_rslora`.
TEST_CASE("LoRA matches PEFT, sharded, recomputed and in a pipeline") {
  const std::string name = GENERATE("qwen2", "even");
  train::Options options = FineTuningOptions(name, "lora");
  options.ranks = GENERATE(1, 3, 2);
  options.recompute = options.ranks == 3;
  if (options.ranks == 2) {
    options.pipeline_ranks = 2;
    options.schedule = "zero_bubble";
  }
  CAPTURE(name, options.ranks);
  ExpectSameCurve(Run(options).Lines(), FixtureSteps(name, "lora"), 1e-4, 1e-4);
}

// The tolerances are those of Llama's test, and a step counts about as many tokens as there.
TEST_CASE("LoRA stays near FP32 over a base in every FP8 recipe", "[unsanitized]") {
  const TempFolder folder;
  train::Options options = FineTuningOptions("qwen2", "lora");
  options.microbatch_size = 12;
  options.global_batch = 24;
  const std::vector<json> exact = Run(options).Lines();
  options.precision = "fp8";
  for (const char* recipe : {"delayed", "current", "rowwise", "blockwise", "mxfp8"}) {
    CAPTURE(recipe);
    options.fp8_config = Fp8Options("qwen2", folder, {{"recipe", recipe}}).fp8_config;
    ExpectSameCurve(Run(options).Lines(), exact, 2e-2, 2e-1);
  }
}

TEST_CASE("New adapters start as PEFT's, and leave the first loss as it is", "[cpu]") {
  train::Options options = FixtureOptions("even");
  options.steps = 1;
  options.lora_rank = 16;
  options.lora_targets = "q_proj, 1.mlp.down_proj";
  const Run run(options);
  ExpectClose({run.Lines()[0]["loss"]}, {FixtureSteps("even")[0]["loss"]}, 1e-5);
  ExpectSaid(run, {"LoRA: rank 16 and alpha 16 in 3 layers"});

  const train::Model model = Must(train::Model::Load(options, /*read_weights=*/false));
  const fsdp::UnitSpec& block = model.units[2];
  const fsdp::ParamSpec& a = block.params.at(models::FindParam(block, "down_proj", models::kLoraA));
  Floats values(a.shape[0] * a.shape[1]);
  Must(a.init(0, absl::MakeSpan(values)));
  const auto [least, most] = std::ranges::minmax(values);
  ExpectClose({-least, most}, Floats(2, 1 / std::sqrt(48.0F)), 0.02);
}

TEST_CASE("The merged model, and the base with the exported adapter, give the trained loss") {
  const TempFolder folder, out;
  const int variant = GENERATE(0, 1, 2);
  CAPTURE(variant);
  train::Options base = FineTuningOptions(variant == 0 ? "qwen2" : "even", "lora");
  base.eval_sequences = base.global_batch;
  base.steps = 2;
  base.lr = 0.02;
  if (variant == 2) {  // Its down_proj is merged in two pieces, and their size cuts no row evenly.
    if (base.device != "cpu") return;
    base.model = folder.Write("config.json", R"({"vocab_size": 128, "hidden_size": 1100,
        "intermediate_size": 4000, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8})");
    base.adapter = "";
    base.lr = 1e-3;
    base.seq_len = 2;
  }
  train::Options options = base;
  options.lora_rank = variant == 2 ? 2 : 0;
  options.pipeline_ranks = variant == 1 ? 2 : 1;
  options.val_data = options.data;
  options.out = out.path();
  options.export_model = options.allow_high_loss = true;
  const float trained = CurveOf(Run(options)).back()["val_loss"];

  train::Options merged = base;
  merged.model = out.path() / "model";
  merged.adapter = "";
  CHECK(std::abs(EvaluatedLoss(base) - trained) > 1e-3);
  base.adapter = out.path() / "adapter";
  ExpectClose({static_cast<float>(EvaluatedLoss(base)), static_cast<float>(EvaluatedLoss(merged))},
              {trained, trained}, 1e-5);
  const json targets =
      json::parse(ReadFile(base.adapter + "/adapter_config.json"))["target_modules"];
  CHECK(targets[0] == (variant == 1 ? "model.layers.1.mlp.down_proj" : "down_proj"));
}

TEST_CASE("A checkpoint holds no frozen base, resumes exactly, and refuses another base") {
  const TempFolder out;
  train::Options options = FineTuningOptions("qwen2", "lora");
  options.precision = "fp8";
  options.reproducible = true;
  options.steps = 3;
  const std::vector<json> unbroken = CurveOf(Run(options));
  options.out = out.path();
  options.checkpoint_every = options.steps = 2;
  Must(Run(options).status());
  const std::string manifest = ReadFile(out.path() / "checkpoints/step-00000002/manifest.json");
  CHECK(manifest.find("weights/model.layers.1.mlp.up_proj.lora_B.weight") != std::string::npos);
  CHECK(manifest.find("weights/model.layers.1.mlp.up_proj.weight") == std::string::npos);

  options.resume = true;
  options.steps = options.ranks = 3;
  train::Options random_base = options;
  random_base.model += "/config.json";
  ExpectError(Run(random_base).status(), {"trained on other weights than those of --model"});
  CHECK(CurveOf(Run(options)) == unbroken);
}

TEST_CASE("A frozen base in FP8 is cast once, and never again in training") {
  train::Options options = FineTuningOptions("qwen2", "lora");
  options.precision = "fp8";
  const train::Job job = Must(train::Job::Load(options));
  // A cast of these zeros would show in the loss.
  const auto last_loss = [&](bool erases_masters) {
    double loss = 0;
    OnRanks(1, [&](Rank& rank) {
      const auto trainer = Must(train::RankTrainer::Create(job, rank.ranks()));
      Must(trainer->Step(0));
      for (const fsdp::ParamShard& param : trainer->shards().params()) {
        if (erases_masters && param.spec->quantized()) Must(trainer->stream().Zero(param.weights));
      }
      Must(trainer->Step(1));
      loss = Must(trainer->Step(2)).loss;
    });
    return loss;
  };
  CHECK(last_loss(true) == last_loss(false));
}

TEST_CASE("An adapter that is more than plain LoRA, or does not fit, is refused by name", "[cpu]") {
  const TempFolder folder;
  train::Options options = FineTuningOptions("qwen2", "lora");
  const std::filesystem::path fixture = options.adapter;
  std::string weights = ReadFile(fixture / "adapter_model.safetensors");
  options.adapter = folder.path();
  const auto refused = [&](const json& change, std::string_view reason) {
    json config = json::parse(ReadFile(fixture / "adapter_config.json"));
    config.update(change);
    folder.Write("adapter_config.json", config.dump());
    folder.Write("adapter_model.safetensors", weights);
    ExpectError(train::PlanRun(options).status(), {"--adapter: ", reason});
  };
  for (const char* key : {"use_dora", "fan_in_fan_out", "lora_bias"}) refused({{key, true}}, key);
  for (const char* key : {"rank_pattern", "alpha_pattern"}) refused({{key, {{"q_proj", 2}}}}, key);
  for (const char* key : {"modules_to_save", "target_parameters"}) refused({{key, {"x"}}}, key);
  refused({{"peft_type", "IA3"}}, "peft_type");
  refused({{"init_lora_weights", "pissa"}}, "init_lora_weights");
  refused({{"r", 0}}, "r must be from 1");
  refused({{"r", 5}}, "but the config needs [5, 32]");
  weights.replace(weights.find("layers.1.mlp.up_proj.lora_B"), 8, "layers.7");
  refused(json::object(), "layers.7.mlp.up_proj.lora_B.weight\" is no LoRA matrix");

  options.lora_rank = 4;
  ExpectError(train::PlanRun(options).status(), {"leave out the --lora flags"});
  options.adapter = "";
  options.lora_targets = "q_proj,lm_head";
  ExpectError(train::PlanRun(options).status(), {"--lora_targets: \"lm_head\" names no linear"});
  options.lora_targets = "q_proj";
  options.freeze = "lora_B";
  ExpectError(train::PlanRun(options).status(), {"leaves nothing to train"});
  options.lora_rank = 0;
  ExpectError(train::PlanRun(options).status(), {"need --lora_rank"});
  options = FixtureOptions("qwen2");
  options.model = fixture;
  ExpectError(train::PlanRun(options).status(), {"pass it as --adapter"});
}

}  // namespace
}  // namespace shard8::testing
