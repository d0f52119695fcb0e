#include "tools/train/job/recipe_json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shard8::train {
namespace {

using Names = absl::Span<const std::string_view>;

constexpr auto kScaleKeys = std::to_array<std::string_view>(
    {"margin", "power_of_two", "history", "amax", "start_at_one", "max_headroom"});
constexpr auto kRecipeKeys = std::to_array<std::string_view>(
    {"recipe", "format", "stochastic_rounding", "fast_accumulation", "emulate", "forward",
     "input_gradient", "weight_gradient", "hadamard", "weight_tiles", "scale_rounding", "input",
     "weight", "grad_output"});
constexpr auto kProducts = std::to_array<std::pair<const char*, bool fp8::Bf16Products::*>>(
    {{"forward", &fp8::Bf16Products::forward},
     {"input_gradient", &fp8::Bf16Products::input_gradient},
     {"weight_gradient", &fp8::Bf16Products::weight_gradient}});
constexpr auto kRoundings = std::to_array<std::string_view>({"floor", "rceil", "even"});
constexpr auto kFormats = std::to_array<std::string_view>({"hybrid", "e4m3"});
constexpr auto kAmaxes = std::to_array<std::string_view>({"largest", "most_recent"});

// Short, and safe to print.
std::string Show(const Json& value) {
  constexpr size_t kLongest = 60;
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : absl::StrCat(text.substr(0, kLongest), "...");
}

absl::Status Wrong(std::string_view key, std::string_view expected, const Json& value) {
  return absl::InvalidArgumentError(
      absl::StrCat(key, " must be ", expected, ", not ", Show(value)));
}

absl::Status CheckKeys(const Json& object, std::initializer_list<Names> groups) {
  if (!object.is_object()) return Wrong("the options", "an object", object);
  std::vector<std::string_view> known;
  for (const Names group : groups) known.insert(known.end(), group.begin(), group.end());
  for (const auto& item : object.items()) {
    if (std::ranges::count(known, item.key()) > 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no option ", Show(item.key()), " here; there are ", absl::StrJoin(known, ", ")));
  }
  return absl::OkStatus();
}

bool IsNull(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_null();
}

// These leave `to` alone if the key is absent.
template <typename Bool>
absl::Status ReadBool(const Json& object, std::string_view key, Bool& to) {
  const auto value = object.find(key);
  if (value == object.end()) return absl::OkStatus();
  if (!value->is_boolean()) return Wrong(key, "true or false", *value);
  to = value->get<bool>();
  return absl::OkStatus();
}

template <typename Int>
absl::Status ReadInt(const Json& object, std::string_view key, int min, int max, Int& to) {
  const auto value = object.find(key);
  if (value == object.end()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(to, ReadWholeNumber(key, *value, min, max));
  return absl::OkStatus();
}

absl::Status ReadScaleOptions(const Json& object, fp8::ScaleOptions& to) {
  ABSL_RETURN_IF_ERROR(ReadInt(object, "margin", -fp8::kMaxMargin, fp8::kMaxMargin, to.margin));
  if (IsNull(object, "power_of_two")) {
    to.power_of_two.reset();
  } else {
    ABSL_RETURN_IF_ERROR(ReadBool(object, "power_of_two", to.power_of_two));
  }
  ABSL_RETURN_IF_ERROR(ReadInt(object, "history", 1, fp8::kMaxHistory, to.history));
  if (object.contains("amax")) {
    ABSL_ASSIGN_OR_RETURN(const int amax, ReadChoice("amax", object["amax"], kAmaxes));
    to.most_recent = amax == 1;
  }
  if (IsNull(object, "max_headroom")) {
    to.max_headroom.reset();
  } else {
    ABSL_RETURN_IF_ERROR(ReadInt(object, "max_headroom", 0, fp8::kMaxHeadroom, to.max_headroom));
  }
  return ReadBool(object, "start_at_one", to.start_at_one);
}

absl::Status ReadRole(const Json& object, fp8::Role role, fp8::ScaleOptions& to) {
  ABSL_RETURN_IF_ERROR(ReadScaleOptions(object, to));
  const auto own = object.find(Name(role));
  if (own == object.end()) return absl::OkStatus();
  absl::Status status = CheckKeys(*own, {kScaleKeys});
  if (status.ok()) status = ReadScaleOptions(*own, to);
  if (status.ok()) return status;
  return absl::InvalidArgumentError(absl::StrCat(Name(role), ": ", status.message()));
}

absl::Status ReadRounding(const Json& object, fp8::Recipe& recipe) {
  // One key sets two fields, whose defaults differ.
  const char* const stochastic = "stochastic_rounding";
  if (IsNull(object, stochastic)) {
    recipe.stochastic_rounding = fp8::Recipe().stochastic_rounding;
    recipe.nvfp4.stochastic_rounding = fp8::Nvfp4Options().stochastic_rounding;
  } else {
    ABSL_RETURN_IF_ERROR(ReadBool(object, stochastic, recipe.stochastic_rounding));
    ABSL_RETURN_IF_ERROR(ReadBool(object, stochastic, recipe.nvfp4.stochastic_rounding));
  }
  if (!object.contains("scale_rounding")) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const int rounding,
                        ReadChoice("scale_rounding", object["scale_rounding"], kRoundings));
  recipe.scale_rounding = static_cast<fp8::ScaleRounding>(rounding);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> ReadWholeNumber(std::string_view key, const Json& value, int min, int max) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number == std::floor(number) && number >= min && number <= max) {
    return static_cast<int>(number);
  }
  return Wrong(key, absl::StrCat("a whole number from ", min, " to ", max), value);
}

absl::StatusOr<int> ReadChoice(std::string_view key, const Json& value, Names choices) {
  const auto* found = std::ranges::find(choices, value.is_string() ? value.get<std::string>() : "");
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  return Wrong(key, absl::StrJoin(choices, " or "), value);
}

absl::Status ReadRecipe(const Json& object, Names others, fp8::Recipe& recipe) {
  ABSL_RETURN_IF_ERROR(CheckKeys(object, {kRecipeKeys, kScaleKeys, others}));
  if (object.contains("recipe")) {
    ABSL_ASSIGN_OR_RETURN(const int scaling,
                          ReadChoice("recipe", object["recipe"], fp8::kScalingNames));
    recipe.scaling = static_cast<fp8::Scaling>(scaling);
  }
  if (IsNull(object, "format")) {
    recipe.gradient_format.reset();
  } else if (object.contains("format")) {
    ABSL_ASSIGN_OR_RETURN(const int format, ReadChoice("format", object["format"], kFormats));
    recipe.gradient_format = format == 0 ? DType::kE5M2 : DType::kE4M3;
  }
  for (const auto& [key, in_bf16] : kProducts) {
    if (!object.contains(key)) continue;
    ABSL_ASSIGN_OR_RETURN(const int choice, ReadChoice(key, object[key], {"bf16", "recipe"}));
    recipe.bf16.*in_bf16 = choice == 0;
  }
  ABSL_RETURN_IF_ERROR(ReadRounding(object, recipe));
  ABSL_RETURN_IF_ERROR(ReadBool(object, "hadamard", recipe.nvfp4.hadamard));
  ABSL_RETURN_IF_ERROR(ReadBool(object, "weight_tiles", recipe.nvfp4.weight_tiles));
  ABSL_RETURN_IF_ERROR(ReadBool(object, "fast_accumulation", recipe.fast_accumulation));
  ABSL_RETURN_IF_ERROR(ReadBool(object, "emulate", recipe.emulate));
  ABSL_RETURN_IF_ERROR(ReadRole(object, fp8::Role::kInput, recipe.input));
  ABSL_RETURN_IF_ERROR(ReadRole(object, fp8::Role::kWeight, recipe.weight));
  return ReadRole(object, fp8::Role::kGradOutput, recipe.grad_output);
}

Json WriteRecipe(const fp8::Recipe& recipe, std::set<fp8::Scaling> scalings) {
  scalings.insert(recipe.scaling);
  const bool scaling_varies = scalings.size() > 1;
  const auto resolved = [&](const auto& option, const Json& value) {
    return option.has_value() || !scaling_varies ? value : Json();
  };
  const DType gradients = recipe.gradient_format.value_or(recipe.format(fp8::Role::kGradOutput));
  const Json format = IsFp4(gradients) ? Json() : Json(kFormats[gradients == DType::kE5M2 ? 0 : 1]);
  Json json = {{"recipe", Name(recipe.scaling)},
               {"format", resolved(recipe.gradient_format, format)},
               {"stochastic_rounding", recipe.rounds_stochastically()},
               {"fast_accumulation", recipe.fast_accumulation},
               {"emulate", recipe.emulate}};
  for (const auto& [key, in_bf16] : kProducts) {
    if (recipe.bf16.*in_bf16) json[key] = "bf16";
  }
  if (scalings.contains(fp8::Scaling::kNvfp4)) {
    json["hadamard"] = recipe.nvfp4.hadamard;
    json["weight_tiles"] = recipe.nvfp4.weight_tiles;
    if (scaling_varies && recipe.stochastic_rounding != recipe.nvfp4.stochastic_rounding) {
      json["stochastic_rounding"] = nullptr;
    }
  }
  if (scalings.contains(fp8::Scaling::kMxfp4)) {
    json["scale_rounding"] = kRoundings[static_cast<int>(recipe.scale_rounding)];
  }
  for (const fp8::Role role : fp8::kRoles) {
    const fp8::ScaleOptions& options = recipe.options(role);
    Json& own = json[Name(role)] = {
        {"margin", options.margin},
        {"power_of_two", resolved(options.power_of_two, recipe.power_of_two(role))}};
    if (recipe.scaling != fp8::Scaling::kDelayed && !scaling_varies) continue;
    own["history"] = options.history;
    own["amax"] = kAmaxes[options.most_recent ? 1 : 0];
    own["start_at_one"] = options.start_at_one;
    own["max_headroom"] = options.max_headroom ? Json(*options.max_headroom) : Json();
  }
  return json;
}

}  // namespace shard8::train
