#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/train/run.h"
#include "tools/train/job/job.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

absl::StatusOr<train::Model> Load(std::string_view config, train::Options options = {}) {
  const TempFolder folder;
  options.fp8_config = folder.Write("fp8.json", config);
  return train::Model::Load(options, /*read_weights=*/false);
}

train::Options With(const train::PrecisionOptions& precision) { return {{}, {}, {}, precision}; }

TEST_CASE("Roles win over the file's top level, flags over both, and later rules over all") {
  const train::Model model =
      Must(Load("\xEF\xBB\xBF"
                R"({
      // Comments are allowed.
      "recipe": "current", "history": 7, "margin": 1, "format": "e4m3", "amax": "most_recent",
      "power_of_two": true, "start_at_one": true, "stochastic_rounding": true,
      "fast_accumulation": true, "emulate": true, "grad_output": {"margin": 3, "history": 16.0, "max_headroom": 4},
      "layers": [{"match": "layers\\.[12]\\.", "precision": "bf16"},
                 {"match": "down_proj$", "precision": "fp8", "margin": -1, "input": {"margin": 4}},
                 {"match": "^lm_head$", "precision": "bf16"}]})",
                With({.fp8_recipe = "delayed", .fp8_margin = 2})));
  const fp8::ScaleOptions all = {2, true, 7, true, true};
  fp8::Recipe expected = {fp8::Scaling::kDelayed, all,  all,  {2, true, 16, true, true, 4},
                          DType::kE4M3,           true, true, true};
  CHECK((model.units[1].params[1].recipe == expected));
  CHECK(model.units[2].params[1].dtype == DType::kBF16);
  expected.input.margin = 4;
  expected.weight.margin = expected.grad_output.margin = -1;
  CHECK(model.units[2].params.back().dtype == DType::kE4M3);
  CHECK((model.units[2].params.back().recipe == expected));
  CHECK((model.fp8.recipe == "delayed" && model.fp8.margin == 2));
  CHECK(!model.fp8.history.has_value());  // The roles differ.
}

TEST_CASE("The record of a config is a config with the same recipes") {
  for (
      const std::string_view config :
      {R"({"recipe": "rowwise", "weight": {"margin": 1}, "stochastic_rounding": true})",
       R"({"recipe": "nvfp4", "hadamard": false, "weight_gradient": "bf16"})",
       R"({"layers": [{"match": "mlp", "recipe": "nvfp4"}], "weight_tiles": false})",
       R"({"precision": "bf16", "scale_rounding": "even", "phases": [{"from_step": 2, "precision": "fp8", "recipe": "mxfp4"}]})",
       R"({"recipe": "nvfp4", "phases": [{"from_step": 2, "recipe": "delayed", "head": "fp8"}]})",
       R"({"layers": [{"match": "mlp", "recipe": "mxfp8"}, {"match": "up", "precision": "bf16"}]})",
       R"({"recipe": "current", "amax": "most_recent", "layers": [{"match": "mlp", "recipe": "delayed"}]})"}) {
    const train::Model model = Must(Load(config)), again = Must(Load(model.fp8.json));
    for (size_t i = 0; i < model.units[1].params.size(); ++i) {
      const auto effect = [&](const train::Model& of, fp8::Role role, int phase) {
        const fsdp::ParamSpec& param = of.units[1].params[i];
        const fp8::Recipe& recipe = param.recipe_in(phase);
        return std::tuple(param.dtype, recipe.scaling, recipe.rounds_stochastically(), recipe.bf16,
                          recipe.nvfp4.hadamard, recipe.nvfp4.weight_tiles, recipe.scale_rounding,
                          recipe.format(role), recipe.power_of_two(role), recipe.history(role),
                          recipe.options(role).margin);
      };
      CAPTURE(config, i);
      for (const fp8::Role role : fp8::kRoles) {
        for (const int phase : {0, 1}) {
          CHECK((effect(again, role, phase) == effect(model, role, phase)));
        }
      }
    }
  }
}

TEST_CASE("Rules name the first or last blocks, and each phase changes what the one before left") {
  const train::Model model = Must(Load(R"({"recipe": "nvfp4",
      "layers": [{"first_blocks": 1, "last_blocks": 2, "match": "mlp", "precision": "bf16"},
                 {"last_blocks": 9, "match": "q_proj", "forward": "bf16"}],
      "phases": [{"from_step": 10, "recipe": "current"},
                 {"from_step": 20, "precision": "fp8", "layers": [{"last_blocks": 1, "precision": "bf16"}]}]})"));
  // For each of the four blocks, its last layer's recipes.
  std::string seen;
  for (int block = 1; block <= 4; ++block) {
    for (const fp8::Recipe& recipe : model.units[block].params.back().recipes()) {
      seen += recipe.bf16 == fp8::Bf16Products::All() ? '-' : Name(recipe.scaling)[0];
    }
    seen += ';';
    CHECK(model.units[block].params[1].recipe_in(1).bf16 == fp8::Bf16Products{.forward = true});
  }
  CHECK(seen == "--c;ncc;--c;;");
  CHECK(!model.units.back().params.back().quantized());
  CHECK(std::tuple(model.fp8.PhaseOf(9), model.fp8.PhaseOf(10), model.fp8.PhaseOf(20)) ==
        std::tuple(0, 1, 2));
  const fsdp::ParamSpec& weight = model.units[2].params.back();
  CHECK((weight.recipe.rounds_stochastically() && !weight.recipe_in(1).rounds_stochastically()));
}

TEST_CASE("A replay with another recipe takes that recipe's own defaults") {
  for (const auto& [from, to] :
       {std::pair("delayed", "nvfp4"), {"nvfp4", "delayed"}, {"mxfp4", "nvfp4"}}) {
    train::Options options = With({.fp8_recipe = from});
    options.replay.fp8 = Must(train::Model::Load(options, false)).fp8.json;
    options.fp8_recipe = to;
    CHECK(Must(train::Model::Load(options, false)).fp8.json ==
          Must(train::Model::Load(With({.fp8_recipe = to}), false)).fp8.json);
  }
}

TEST_CASE("Options that change nothing get a note") {
  CHECK(absl::StrContains(Must(Load(R"({"recipe": "mxfp4", "hadamard": true})")).fp8.note,
                          "no layer uses nvfp4"));
  CHECK(absl::StrContains(
      Must(Load(R"({"precision": "bf16", "phases": [{"from_step": 2, "recipe": "nvfp4"}]})"))
          .fp8.note,
      "no layer runs in nvfp4"));
  CHECK(Must(Load(R"({"layers": [{"last_blocks": 0, "precision": "bf16"}]})"))
            .units[4]
            .params.back()
            .quantized());
  CHECK(absl::StrContains(Must(Load(R"({"recipe": "mxfp8", "scale_rounding": "rceil"})")).fp8.note,
                          "no layer uses mxfp4"));
  CHECK(Must(Load(R"({"history": 3})")).fp8.note.empty());
  CHECK(Must(Load(R"({"recipe": "rowwise"})")).fp8.note.empty());
  CHECK(absl::StrContains(Must(Load(R"({"recipe": "rowwise", "history": 3})")).fp8.note,
                          "no effect"));
  CHECK(absl::StrContains(
      Must(train::Model::Load(With({.precision = "bf16", .fp8_margin = 1}), false)).fp8.note,
      "no effect"));
}

// The weights come from a folder and all sequences are the same, so only the rounding can differ.
TEST_CASE("Stochastic rounding differs between seeds, and between microbatches") {
  const TempFolder folder;
  const auto norm = [&](bool stochastic, uint64_t seed, int microbatches) {
    train::Options options = Fp8Options("even", folder, {{"stochastic_rounding", stochastic}});
    options.data = folder.Write("one.txt", ReadFile(options.data).substr(0, options.seq_len + 1));
    options.steps = options.microbatch_size = 1;
    options.global_batch = microbatches;
    options.seed = seed;
    options.reproducible = true;
    return Run(options).Lines()[0]["grad_norm"].get<double>();
  };
  CHECK(norm(false, 0, 1) == norm(false, 1, 2));
  CHECK(norm(true, 0, 1) != norm(true, 1, 1));
  CHECK(norm(true, 0, 1) != norm(true, 0, 2));
}

TEST_CASE("A bad FP8 config is refused with its place and cause") {
  const auto refused = [](std::string_view config, std::string_view reason) {
    ExpectError(Load(config).status(), {"--fp8_config: ", reason});
  };
  refused("", "not JSON");
  refused("{\n\"margin\": 1,\n}", "line 3");
  refused("[]", "JSON object");
  refused(std::string(100000, '['), "more keys or levels");
  refused(std::string(2 << 20, ' '), "the limit is 1048576");
  refused(R"({"margin": 1, "margin": 2})", "\"margin\" is repeated");
  refused(R"({"marign": 1})", "no option \"marign\" here; there are recipe");
  refused(R"({"margin": "1"})", "margin must be a whole number from -32 to 32, not \"1\"");
  refused(R"({"history": 1.5})", "not 1.5");
  refused(R"({"history": 4294967297})", "from 1 to 65536");
  refused(R"({"emulate": 1})", "true or false");
  refused(R"({"recipe": "mx"})", "delayed or current or rowwise or blockwise or mxfp8");
  refused(R"({"weight": {"format": "e4m3"}})", "weight: there is no option \"format\"");
  refused(R"({"input": 3})", "input: the options must be an object");
  refused(R"({"layers": {}})", "a list");
  refused(R"({"layers": [{"precision": "bf16"}]})", "rule 1 of layers: it needs \"match\"");
  refused(R"({"layers": [{"match": "mlp"}, {"match": "("}]})",
          "rule 2 of layers: match is not a valid");
  refused(R"({"layers": [{"match": "fc1"}]})", "matches no layer");
  refused(R"({"layers": [{"match": "lm_head", "precision": "fp8"}]})", "always run in bf16");
  refused(R"({"layers": [{"match": "mlp", "precision": "fp32"}]})", "fp8 or bf16");
  refused(R"({"fast_accumulation": true, "layers": [{"match": "up", "recipe": "blockwise"}]})",
          "model.layers.0.mlp.up_proj: blockwise");
  refused(R"({"forward": "fp8"})", "forward must be bf16 or recipe");
  refused(R"({"scale_rounding": "up"})", "floor or rceil or even");
  refused(R"({"layers": [3]})", "rule 1 of layers: it needs");
  refused(R"({"layers": [{"last_blocks": -1}]})", "last_blocks must be a whole number from 0");
  refused(R"({"layers": [{"last_blocks": 0, "precison": "bf16"}]})", "no option \"precison\"");
  refused(R"({"layers": [{"first_blocks": 1, "match": "lm_head"}]})", "no layer of those blocks");
  refused(R"({"phases": {"from_step": 2}})", "phases must be a list");
  refused(R"({"phases": [{"precision": "bf16"}]})", "phase 1 of phases: it needs \"from_step\"");
  refused(R"({"phases": [{"from_step": 0}]})", "from_step must be a whole number from 1");
  refused(R"({"phases": [{"from_step": 5}, {"from_step": 5}]})",
          "phase 2 of phases: from_step must be above");
  refused(R"({"phases": [{"from_step": 5, "phases": []}]})", "no option \"phases\"");
  refused(R"({"margin": 1, "phases": [{"from_step": 5, "recipe": "nvfp4"}]})",
          "q_proj in phase 1: nvfp4 has no margin");
  ExpectError(Run(With({.fp8_config = "absent.json"})).status(),
              {"--fp8_config: cannot open absent.json"});
  ExpectError(Run(With({.precision = "bf16", .fp8_config = "a.json"})).status(),
              {"needs --precision=fp8"});
}

TEST_CASE("A run records its resolved recipe, and how each product ran") {
  const TempFolder folder;
  train::Options options =
      Fp8Options("even", folder, json::parse(R"({"recipe": "blockwise", "layers": [
      {"match": "up_proj", "emulate": true}, {"match": "0.mlp.down", "precision": "bf16"}]})"));
  options.steps = 1;
  const Run run(options);
  const json record = run.Record();
  CHECK(record["options"]["fp8_recipe"] == "blockwise");
  CHECK(record["fp8"]["format"] == "e4m3");
  CHECK(record["fp8"]["weight"] == json{{"margin", 0}, {"power_of_two", true}});
  CHECK(record["products"]["model.layers.0.mlp.up_proj"] == "fp8_emulated");
  CHECK(record["products"]["model.layers.0.mlp.down_proj"] == "bf16");
  CHECK(record["products"]["model.layers.1.mlp.down_proj"] == "fp8");
  CHECK(absl::StrContains(run.console(), "1 bf16, 11 blockwise, 2 blockwise (emulated)"));
}

TEST_CASE("With every layer kept in BF16, a run equals one in BF16") {
  const TempFolder folder;
  train::Options options = Fp8Options(
      "even", folder, json::parse(R"({"layers": [{"match": "", "precision": "bf16"}]})"));
  options.steps = 2;
  options.fp8_stats = true;
  train::Options wide = FixtureOptions("even");
  wide.steps = 2;
  wide.precision = "bf16";
  ExpectSameCurve(Run(options).Lines(), Run(wide).Lines(), 0, 0);
}

// Gives one product a scale of its own, though it shares its input with two others.
class ByProduct final : public fp8::CustomRecipe {
 public:
  std::string name() const override { return "by product"; }
  float NextScale(const Observation& latest, std::vector<double>& /*state*/) const override {
    return absl::StrContains(latest.product, "k_proj") ? 11 : 10;
  }
};

TEST_CASE("The trainer casts with the scales of a custom recipe") {
  const TempFolder folder;
  train::Options options = Fp8Options("even", folder, json::object());
  options.steps = 2;
  options.fp8_stats = true;
  options.custom_recipe = std::make_shared<ByProduct>();
  const Run run(options);
  CHECK(run.Record()["fp8"]["custom"] == "by product");
  const std::vector<json> slots = run.Lines("fp8.jsonl");
  REQUIRE(slots.size() == 84);
  for (int i = 0; i < 42; ++i) CHECK(slots[42 + i]["scale"] == (i % 7 == 1 ? 11 : 10));
  options.fp8_recipe = "current";
  ExpectError(Run(options).status(), {"no layer uses that"});
}

}  // namespace
}  // namespace shard8::testing
