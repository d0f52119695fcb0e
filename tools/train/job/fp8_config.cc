#include "tools/train/job/fp8_config.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/within.h"
#include "io/input_file.h"
#include "tools/train/job/layer_recipes.h"

namespace shard8::train {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr int kMaxDepth = 8;
constexpr size_t kMaxKeys = 64;
constexpr int kMaxFromStep = 1'000'000'000;

// The layers' recipes in one phase.
using Phase = std::vector<LayerRecipe>;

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
  ABSL_RETURN_IF_ERROR(
      ReadRecipe(settings, {"precision", "layers", "head", "phases", "custom"}, recipe));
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
  if (recipe.rounds_stochastically() == plain.rounds_stochastically()) {
    settings.erase("stochastic_rounding");
  }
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

// The first is that of the top level. `first_steps` gets the steps at which the others begin.
absl::StatusOr<std::vector<Phase>> ReadPhases(const Json& settings, Phase layers,
                                              std::vector<int64_t>& first_steps) {
  ABSL_RETURN_IF_ERROR(ApplySettings(settings, "phases", layers));
  std::vector<Phase> phases = {layers};
  const Json changes = settings.value("phases", Json::array());
  if (!changes.is_array() || changes.size() >= fsdp::kMaxRecipePhases) {
    return absl::InvalidArgumentError(
        absl::StrCat("phases must be a list of up to ", fsdp::kMaxRecipePhases - 1, " objects"));
  }
  const auto add = [&](const Json& change) -> absl::Status {
    if (!change.contains("from_step")) {
      return absl::InvalidArgumentError(
          "it needs \"from_step\", the first step that it applies to");
    }
    ABSL_ASSIGN_OR_RETURN(const int step,
                          ReadWholeNumber("from_step", change["from_step"], 1, kMaxFromStep));
    if (!first_steps.empty() && step <= first_steps.back()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "from_step must be above the previous phase's ", first_steps.back(), ", not ", step));
    }
    ABSL_RETURN_IF_ERROR(ApplySettings(change, "from_step", layers));
    first_steps.push_back(step);
    phases.push_back(layers);
    return absl::OkStatus();
  };
  for (const Json& change : changes) {
    const std::string place = absl::StrCat("phase ", phases.size(), " of phases");
    ABSL_RETURN_IF_ERROR(Within(place, add(change)));
  }
  return phases;
}

// Gives the weight of layer `index` its type, and its recipe in each phase.
absl::Status Assign(absl::Span<const Phase> phases, size_t index, const RecipeOptions& options) {
  std::vector<fp8::Recipe> recipes;
  bool quantized = false;
  for (const Phase& phase : phases) {
    const LayerRecipe& layer = phase[index];
    if (!layer.quantized()) {
      recipes.push_back({.keep_bf16 = layer.recipe.keep_bf16, .bf16 = fp8::Bf16Products::All()});
      continue;
    }
    const std::string when = recipes.empty() ? "" : absl::StrCat(" in phase ", recipes.size());
    ABSL_RETURN_IF_ERROR(Within(layer.name + when, fp8::CheckRecipe(layer.recipe)));
    quantized = true;
    recipes.push_back(layer.recipe);
    if (layer.recipe.scaling == fp8::Scaling::kDelayed) {
      recipes.back().custom = options.custom_recipe;
    }
  }
  fsdp::ParamSpec& weight = *phases[0][index].weight;
  weight.dtype = quantized ? DType::kE4M3 : DType::kBF16;
  if (!quantized) return absl::OkStatus();
  weight.recipe = recipes[0];
  weight.later_recipes.assign(recipes.begin() + 1, recipes.end());
  return absl::OkStatus();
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

// `named` has every layer's scalings, and `used` those that quantise a layer in some phase.
std::string NoteOnUnusedOptions(const Json& settings, absl::Span<const Phase> phases,
                                const std::set<fp8::Scaling>& named,
                                const std::set<fp8::Scaling>& used, bool customised) {
  using enum fp8::Scaling;
  std::vector<std::string> notes;
  const auto sets_history = [](const Phase& phase) {
    return std::ranges::any_of(phase, SetsHistory, &LayerRecipe::recipe);
  };
  if ((customised || !used.contains(kDelayed)) && std::ranges::any_of(phases, sets_history)) {
    notes.emplace_back(
        "history and amax have no effect, since no layer uses delayed scaling's own rule");
  }
  const std::string text = settings.dump(-1, ' ', false, Json::error_handler_t::replace);
  for (const auto& [key, owner] :
       {std::pair("hadamard", kNvfp4), {"weight_tiles", kNvfp4}, {"scale_rounding", kMxfp4}}) {
    if (used.contains(owner) || !absl::StrContains(text, absl::StrCat("\"", key, "\":"))) continue;
    notes.push_back(absl::StrCat(key, " has no effect, since no layer uses ", Name(owner)));
  }
  for (const fp8::Scaling scaling : named) {
    if (scaling == kDelayed || used.contains(scaling)) continue;
    notes.push_back(absl::StrCat("no layer runs in ", Name(scaling),
                                 ", since each has another recipe or is in bf16; \"precision\": "
                                 "\"fp8\" undoes an earlier bf16"));
  }
  return absl::StrJoin(notes, "; ");
}

absl::StatusOr<Fp8Config> Configure(const RecipeOptions& options,
                                    std::vector<fsdp::UnitSpec>& units) {
  ABSL_ASSIGN_OR_RETURN(const Json settings, ReadSettings(options));
  std::vector<int64_t> first_steps;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Phase> phases,
                        ReadPhases(settings, DefaultLayerRecipes(units), first_steps));
  for (size_t layer = 0; layer < phases[0].size(); ++layer) {
    ABSL_RETURN_IF_ERROR(Assign(phases, layer, options));
  }
  std::set<fp8::Scaling> named, used;
  for (const Phase& phase : phases) {
    for (const LayerRecipe& layer : phase) {
      named.insert(layer.recipe.scaling);
      if (layer.quantized()) used.insert(layer.recipe.scaling);
    }
  }
  const bool customised = options.custom_recipe != nullptr;
  if (customised && !used.contains(fp8::Scaling::kDelayed)) {
    return absl::InvalidArgumentError(
        "a custom recipe replaces \"delayed\", but no layer uses that");
  }

  fp8::Recipe recipe;
  ABSL_RETURN_IF_ERROR(ReadRecipe(settings, {"precision", "layers", "head", "phases"}, recipe));
  Json record = WriteRecipe(recipe, named);
  if (customised) record["custom"] = options.custom_recipe->name();
  if (settings.value("precision", "") == "bf16") record["precision"] = "bf16";
  if (phases[0].back().allowed) record["head"] = "fp8";
  record["layers"] = settings.value("layers", Json::array());
  if (!first_steps.empty()) record["phases"] = settings["phases"];
  return Fp8Config{.recipe = std::string(Name(recipe.scaling)),
                   .history = CommonTo(recipe, &fp8::ScaleOptions::history),
                   .margin = CommonTo(recipe, &fp8::ScaleOptions::margin),
                   .json = record.dump(-1, ' ', false, Json::error_handler_t::replace),
                   .note = NoteOnUnusedOptions(settings, phases, named, used, customised),
                   .first_steps = std::move(first_steps)};
}

}  // namespace

models::Precision PrecisionOf(const PrecisionOptions& options) {
  if (options.precision == "fp32") return models::Precision::kFp32;
  return options.precision == "bf16" ? models::Precision::kBf16 : models::Precision::kFp8;
}

int Fp8Config::PhaseOf(int64_t step) const {
  return static_cast<int>(std::ranges::upper_bound(first_steps, step) - first_steps.begin());
}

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
