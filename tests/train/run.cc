#include "tests/train/run.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "tests/support/back_end.h"
#include "tools/train/loop/trainer.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

constexpr std::string_view kFixtures = "tests/train/parity/";
// The first step, one with the first update, and one whose update had moments to start from.
constexpr int kFewSteps = 3;

json Expected(std::string_view name, std::string_view run) {
  json expected = json::parse(ReadFile(absl::StrCat(kFixtures, name, "/", run, ".json")));
  if (back_end::IsSlow()) {
    expected["flags"]["steps"] = kFewSteps;
    expected["steps"].get_ref<json::array_t&>().resize(kFewSteps);
  }
  return expected;
}

}  // namespace

train::Options FixtureOptions(std::string_view name, std::string_view run) {
  const json flags = Expected(name, run)["flags"];
  return {train::InputOptions{.model = absl::StrCat(kFixtures, name),
                              .data = absl::StrCat(kFixtures, "text.txt"),
                              .shuffle = false,
                              .freeze = flags["freeze"]},
          train::BatchOptions{.steps = flags["steps"],
                              .seq_len = flags["seq_len"],
                              .microbatch_size = flags["microbatch_size"],
                              .global_batch = flags["global_batch"]},
          train::OptimizerOptions{.lr = flags["lr"],
                                  .weight_decay = flags["weight_decay"],
                                  .clip_norm = flags["clip_norm"]},
          train::PrecisionOptions{.precision = "fp32"},
          train::RankOptions{.device = std::string(back_end::DeviceFlag()), .threads = 1}};
}

std::vector<json> FixtureSteps(std::string_view name, std::string_view run) {
  return Expected(name, run)["steps"];
}

train::Options FineTuningOptions(std::string_view name, std::string_view run) {
  train::Options options = FixtureOptions(name, run);
  if (name == "qwen2") options.data = absl::StrCat(kFixtures, "chat");
  if (run == "lora") options.adapter = options.model + "/adapter";
  return options;
}

train::Options Fp8Options(std::string_view name, const TempFolder& folder, json config) {
  train::Options options = FixtureOptions(name);
  const auto emulate = [&](json& settings) {
    const std::string recipe = settings.value("recipe", "");
    if (options.device == "cuda" && (recipe == "mxfp8" || recipe.ends_with("fp4"))) {
      settings.emplace("emulate", true);
    }
  };
  emulate(config);
  if (config.contains("phases")) std::ranges::for_each(config["phases"], emulate);
  options.precision = "fp8";
  options.fp8_config = folder.Write("fp8.json", config.dump());
  return options;
}

json PhasedConfig() {
  return json::parse(R"({"history": 2, "layers": [
        {"first_blocks": 1, "match": "attn", "weight_gradient": "bf16"},
        {"last_blocks": 1, "match": "up|q_", "forward": "bf16"}],
      "phases": [
        {"from_step": 2, "recipe": "nvfp4", "layers": [
          {"match": "down", "input_gradient": "bf16"}, {"match": "gate", "recipe": "delayed"}]},
        {"from_step": 3, "precision": "bf16"},
        {"from_step": 4, "precision": "fp8", "recipe": "delayed", "forward": "recipe"},
        {"from_step": 6, "history": 3, "stochastic_rounding": true}]})");
}

std::vector<json> Fp8Configs() {
  std::vector<json> configs;
  configs.reserve(fp8::kScalingNames.size() + 2);
  for (const std::string_view name : fp8::kScalingNames) configs.push_back({{"recipe", name}});
  configs.push_back(PhasedConfig());
  configs.push_back(json::parse(R"({"stochastic_rounding": true, "layers": [
      {"match": "0.self_attn.k", "precision": "bf16"}, {"match": "0.self_attn.v", "margin": 2},
      {"match": "1.self_attn.[kv]", "recipe": "blockwise"}, {"match": "gate", "recipe": "rowwise"},
      {"match": "1.mlp.up", "recipe": "mxfp8", "emulate": true}]})"));
  return configs;
}

std::vector<train::OptimizerOptions> OptimizerModes(const train::OptimizerOptions& base) {
  std::vector<train::OptimizerOptions> modes(7, base);
  modes[0].optimizer_state = "bf16";
  modes[1].optimizer_state = modes[5].optimizer_state = modes[6].optimizer_state = "8bit";
  modes[2].master_dtype = modes[5].master_dtype = modes[6].master_dtype = "bf16";
  modes[3].offload = modes[6].offload = "optimizer";
  modes[4].optimizer = modes[6].optimizer = "muon";
  return modes;
}

Run::Run(train::Options options) {
  if (options.out.empty()) options.out = folder_.path();
  out_ = options.out;
  std::ostringstream console;
  status_ = train::Train(options, console);
  console_ = console.str();
}

json Run::Record() const { return json::parse(ReadFile(out_ / "run.json")); }

std::vector<json> Run::Lines(std::string_view file) const {
  if (!std::filesystem::exists(out_ / file)) Must(status_);
  std::vector<json> lines;
  for (const auto line : absl::StrSplit(ReadFile(out_ / file), '\n', absl::SkipEmpty())) {
    lines.push_back(json::parse(line));
  }
  return lines;
}

std::vector<json> CurveOf(const Run& run) {
  Must(run.status());
  std::vector<json> lines = run.Lines();
  for (json& line : lines) {
    for (const char* key : {"tokens_per_s", "elapsed_s", "time"}) line.erase(key);
  }
  return lines;
}

double EvaluatedLoss(train::Options options) {
  options.eval_only = true;
  const Run run(std::move(options));
  Must(run.status());
  const size_t line = run.console().find("\nloss ");
  Expect(line != std::string::npos);
  return std::stod(run.console().substr(line + sizeof("\nloss")));
}

std::vector<int64_t> CheckpointsIn(const TempFolder& out) {
  return Must(fsdp::ListCheckpoints(out.path() / "checkpoints"));
}

void ExpectSaid(const Run& run, std::initializer_list<std::string_view> parts, Where where) {
  ExpectError(absl::UnknownError(run.console()), parts, where);
}

void ExpectSameCurve(const std::vector<json>& actual, const std::vector<json>& expected,
                     double loss_tolerance, double norm_tolerance, Where where) {
  Expect(actual.size() == expected.size() && !actual.empty(), where);
  for (size_t i = 0; i < actual.size(); ++i) {
    ExpectClose({actual[i]["loss"]}, {expected[i]["loss"]}, loss_tolerance, where);
    ExpectClose({actual[i]["grad_norm"]}, {expected[i]["grad_norm"]}, norm_tolerance, where);
  }
}

}  // namespace shard8::testing
