#include "tools/train/job/fp8_config.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "device/within.h"
#include "fp8/linear.h"
#include "io/input_file.h"
#include "tools/train/job/pattern.h"
#include "tools/train/job/recipe_json.h"

namespace shard8::train {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr int kMaxDepth = 8;
constexpr size_t kMaxKeys = 64;
constexpr size_t kMaxRules = 1024;

struct Layer {
  std::string name;
  fsdp::ParamSpec* weight = nullptr;  // Null if it cannot run in FP8.
  fp8::Recipe recipe;
  bool in_fp8 = true;
};

// Takes comments, and refuses a repeated key, of which JSON would keep the last without a word.
absl::StatusOr<Json> Parse(const std::string& text) {
  std::vector<std::set<std::string>> open_objects;
  std::string problem;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (!problem.empty()) return false;
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key &&
        !open_objects.back().insert(value.get<std::string>()).second) {
      problem = absl::StrCat("the key ", value.dump(-1, ' ', true).substr(0, 60), " is repeated");
    }
    if (depth > kMaxDepth || (!open_objects.empty() && open_objects.back().size() > kMaxKeys)) {
      problem = "it has more keys or levels than there are options";
    }
    return problem.empty();
  };
  try {
    Json json = Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    if (problem.empty()) return json;
  } catch (const Json::exception& error) {
    if (!problem.empty()) return absl::InvalidArgumentError(problem);
    const std::string_view what = error.what();
    problem = absl::StrCat("it is not JSON in UTF-8: ", what.substr(what.find("] ") + 2, 200));
  }
  return absl::InvalidArgumentError(problem);
}

absl::StatusOr<Json> ReplayedSettings(const RecipeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Json settings, Parse(options.replayed));
  fp8::Recipe recipe;
  ABSL_RETURN_IF_ERROR(ReadRecipe(settings, {"layers", "head", "custom"}, recipe));
  if (settings.contains("custom") &&
      (options.custom_recipe == nullptr || settings["custom"] != options.custom_recipe->name())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the run had the custom recipe ", settings["custom"].dump(), "; use that run's program"));
  }
  settings.erase("custom");
  if (!options.fp8_recipe || options.fp8_recipe == Name(recipe.scaling)) return settings;
  // The record spells out its recipe's defaults, which must not pass on to another recipe.
  const fp8::Recipe plain = {.scaling = recipe.scaling};
  const fp8::Role gradient = fp8::Role::kGradOutput;
  if (recipe.format(gradient) == plain.format(gradient)) settings.erase("format");
  for (const fp8::Role role : fp8::kRoles) {
    if (recipe.power_of_two(role) != plain.power_of_two(role)) continue;
    settings[Name(role)]["power_of_two"] = nullptr;
  }
  return settings;
}

absl::StatusOr<Json> ReadSettings(const RecipeOptions& options) {
  Json settings = Json::object();
  if (!options.replayed.empty()) {
    ABSL_ASSIGN_OR_RETURN(settings, ReplayedSettings(options));
  } else if (!options.fp8_config.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::string text,
                          io::ReadWholeFile(options.fp8_config, kMaxFileBytes));
    ABSL_ASSIGN_OR_RETURN(settings, Parse(text));
    if (!settings.is_object()) return absl::InvalidArgumentError("it must hold a JSON object");
  }
  const auto override_with = [&](const char* key, const auto& flag) {
    if (!flag.has_value()) return;
    settings[key] = *flag;
    for (const fp8::Role role : fp8::kRoles) {
      if (const auto own = settings.find(Name(role)); own != settings.end() && own->is_object()) {
        own->erase(key);
      }
    }
  };
  override_with("recipe", options.fp8_recipe);
  override_with("history", options.fp8_history);
  override_with("margin", options.fp8_margin);
  return settings;
}

// Makes the head's weight FP8 and returns it, or returns null if the settings leave it in BF16.
absl::StatusOr<fsdp::ParamSpec*> ReadHead(const Json& settings,
                                          std::vector<fsdp::UnitSpec>& units) {
  ABSL_ASSIGN_OR_RETURN(const int choice,
                        ReadChoice("head", settings.value("head", Json("bf16")), {"fp8", "bf16"}));
  if (choice != 0) return nullptr;
  fsdp::ParamSpec& weight = models::HeadWeightOf(units);
  if (!fp8::SupportsWeight(weight.shape[0], weight.shape[1])) {
    return absl::InvalidArgumentError(absl::StrCat(
        "an fp8 head needs a vocab_size and a hidden_size that are multiples of 16, not ",
        weight.shape[0], " and ", weight.shape[1]));
  }
  weight.dtype = DType::kE4M3;
  return &weight;
}

std::vector<Layer> LayersOf(std::vector<fsdp::UnitSpec>& units, fsdp::ParamSpec* head,
                            const fp8::Recipe& recipe) {
  std::vector<Layer> layers;
  for (fsdp::UnitSpec& block : absl::MakeSpan(units).subspan(1, units.size() - 2)) {
    for (fsdp::ParamSpec& param : block.params) {
      if (param.shape.size() != 2) continue;
      layers.push_back(
          {std::string(LayerOf(param.name)), param.quantized() ? &param : nullptr, recipe});
    }
  }
  layers.push_back({"lm_head", head, recipe});
  layers.back().recipe.keep_bf16 = units.front().tied;
  return layers;
}

absl::Status ApplyRule(const Json& rule, std::vector<Layer>& layers) {
  if (!rule.is_object() || !rule.contains("match") || !rule["match"].is_string()) {
    return absl::InvalidArgumentError("it needs \"match\", a regular expression for layer names");
  }
  const absl::StatusOr<Pattern> matches = CompilePattern(rule["match"].get<std::string>());
  if (!matches.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("match ", matches.status().message()));
  }
  bool matched = false;
  bool eligible = false;
  for (Layer& layer : layers) {
    if (!(*matches)(layer.name)) continue;
    matched = true;
    eligible = eligible || layer.weight != nullptr;
    ABSL_RETURN_IF_ERROR(ReadRecipe(rule, {"match", "precision"}, layer.recipe));
    if (!rule.contains("precision")) continue;
    ABSL_ASSIGN_OR_RETURN(const int choice,
                          ReadChoice("precision", rule["precision"], {"fp8", "bf16"}));
    layer.in_fp8 = choice == 0;
  }
  if (eligible || (matched && rule.value("precision", "") == "bf16")) return absl::OkStatus();
  if (matched) {
    return absl::InvalidArgumentError(
        "it matches only layers that always run in bf16: the head without \"head\": \"fp8\", or "
        "sizes that are not multiples of 16");
  }
  return absl::InvalidArgumentError(
      absl::StrCat("it matches no layer; they have names like ", layers.front().name));
}

absl::Status Assign(const std::vector<Layer>& layers, const RecipeOptions& options) {
  bool customised = false;
  for (const Layer& layer : layers) {
    if (layer.weight == nullptr) continue;
    if (!layer.in_fp8) {
      layer.weight->dtype = DType::kBF16;
      continue;
    }
    ABSL_RETURN_IF_ERROR(Within(layer.name, fp8::CheckRecipe(layer.recipe)));
    layer.weight->recipe = layer.recipe;
    if (layer.recipe.scaling != fp8::Scaling::kDelayed) continue;
    layer.weight->recipe.custom = options.custom_recipe;
    customised = true;
  }
  if (customised || options.custom_recipe == nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError("a custom recipe replaces \"delayed\", but no layer uses that");
}

bool SetsHistory(const fp8::Recipe& recipe) {
  return std::ranges::any_of(fp8::kRoles, [&](fp8::Role role) {
    const fp8::ScaleOptions& options = recipe.options(role);
    return options.history != fp8::ScaleOptions().history || options.most_recent;
  });
}

std::optional<int> CommonTo(const fp8::Recipe& recipe, int fp8::ScaleOptions::* option) {
  const int value = recipe.input.*option;
  if (recipe.weight.*option != value || recipe.grad_output.*option != value) return std::nullopt;
  return value;
}

absl::StatusOr<Fp8Config> Configure(const RecipeOptions& options,
                                    std::vector<fsdp::UnitSpec>& units) {
  ABSL_ASSIGN_OR_RETURN(const Json settings, ReadSettings(options));
  fp8::Recipe recipe;
  ABSL_RETURN_IF_ERROR(ReadRecipe(settings, {"layers", "head"}, recipe));
  const Json rules = settings.value("layers", Json::array());
  if (!rules.is_array() || rules.size() > kMaxRules) {
    return absl::InvalidArgumentError(
        absl::StrCat("layers must be a list of up to ", kMaxRules, " rules"));
  }
  ABSL_ASSIGN_OR_RETURN(fsdp::ParamSpec* const head, ReadHead(settings, units));
  std::vector<Layer> layers = LayersOf(units, head, recipe);
  for (size_t i = 0; i < rules.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        Within(absl::StrCat("rule ", i + 1, " of layers"), ApplyRule(rules[i], layers)));
  }
  ABSL_RETURN_IF_ERROR(Assign(layers, options));

  const auto any_layer = [&](const auto& predicate) {
    return std::ranges::any_of(layers, predicate);
  };
  Json record = WriteRecipe(recipe, any_layer([&](const Layer& layer) {
                              return layer.recipe.scaling != recipe.scaling;
                            }));
  const bool has_history = any_layer([](const Layer& layer) {
    return layer.weight != nullptr && layer.in_fp8 &&
           layer.weight->recipe.history(fp8::Role::kInput) > 0;
  });
  const bool sets_history = any_layer([](const Layer& layer) { return SetsHistory(layer.recipe); });
  if (options.custom_recipe != nullptr) record["custom"] = options.custom_recipe->name();
  if (head != nullptr) record["head"] = "fp8";
  record["layers"] = rules;
  return Fp8Config{
      .recipe = std::string(Name(recipe.scaling)),
      .history = CommonTo(recipe, &fp8::ScaleOptions::history),
      .margin = CommonTo(recipe, &fp8::ScaleOptions::margin),
      .json = record.dump(-1, ' ', false, Json::error_handler_t::replace),
      .note =
          sets_history && !has_history
              ? "history and amax have no effect, since no layer uses delayed scaling's own rule"
              : ""};
}

}  // namespace

models::Precision PrecisionOf(const PrecisionOptions& options) {
  if (options.precision == "fp32") return models::Precision::kFp32;
  return options.precision == "bf16" ? models::Precision::kBf16 : models::Precision::kFp8;
}

std::string_view LayerOf(std::string_view weight) { return absl::StripSuffix(weight, ".weight"); }

absl::StatusOr<Fp8Config> ConfigureFp8(const RecipeOptions& options,
                                       std::vector<fsdp::UnitSpec>& units) {
  if (PrecisionOf(options) != models::Precision::kFp8) {
    const bool given = options.fp8_recipe || options.fp8_history || options.fp8_margin;
    return Fp8Config{.note = given ? "the --fp8 flags have no effect without --precision=fp8" : ""};
  }
  absl::StatusOr<Fp8Config> config = Configure(options, units);
  if (!config.ok() && !options.replayed.empty()) return Within("--config", config.status());
  if (config.ok() || options.fp8_config.empty()) return config;
  return Within("--fp8_config", config.status());
}

}  // namespace shard8::train
