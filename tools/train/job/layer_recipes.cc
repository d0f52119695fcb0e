#include "tools/train/job/layer_recipes.h"

#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "models/llama_spec.h"
#include "models/lora.h"
#include "tools/train/job/pattern.h"

namespace shard8::train {
namespace {

constexpr size_t kMaxRules = 1024;
constexpr int kMaxBlocks = 1 << 20;
constexpr auto kRuleKeys =
    std::to_array<std::string_view>({"match", "first_blocks", "last_blocks", "precision"});

absl::Status ApplyOptions(const Json& object, absl::Span<const std::string_view> other_keys,
                          LayerRecipe& layer) {
  ABSL_RETURN_IF_ERROR(ReadRecipe(object, other_keys, layer.recipe));
  if (!object.contains("precision")) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const int choice,
                        ReadChoice("precision", object["precision"], {"fp8", "bf16"}));
  layer.in_bf16 = choice == 1;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<LayerRecipe*>> Select(const Json& rule,
                                                 std::vector<LayerRecipe>& layers) {
  const bool by_blocks = rule.contains("first_blocks") || rule.contains("last_blocks");
  if (rule.contains("match") ? !rule["match"].is_string() : !by_blocks) {
    return absl::InvalidArgumentError(
        "it needs \"match\", a regular expression for layer names, or a number of "
        "\"first_blocks\" or \"last_blocks\"");
  }
  const absl::StatusOr<Pattern> matches = CompilePattern(rule.value("match", "."));
  if (!matches.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("match ", matches.status().message()));
  }
  const auto count = [&](const char* key) {
    return rule.contains(key) ? ReadWholeNumber(key, rule[key], 0, kMaxBlocks) : 0;
  };
  ABSL_ASSIGN_OR_RETURN(const int first, count("first_blocks"));
  ABSL_ASSIGN_OR_RETURN(const int last, count("last_blocks"));
  const int blocks = layers[layers.size() - 2].block.value_or(0) + 1;
  std::vector<LayerRecipe*> selected;
  for (LayerRecipe& layer : layers) {
    const bool in_range = layer.block && (*layer.block < first || *layer.block >= blocks - last);
    if ((in_range || !by_blocks) && (*matches)(layer.name)) selected.push_back(&layer);
  }
  if (!selected.empty() || (by_blocks && first + last == 0)) return selected;
  return absl::InvalidArgumentError(absl::StrCat("it matches no layer",
                                                 by_blocks ? " of those blocks" : "",
                                                 "; they have names like ", layers.front().name));
}

absl::Status ApplyRule(const Json& rule, std::vector<LayerRecipe>& layers) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<LayerRecipe*> selected, Select(rule, layers));
  LayerRecipe spare;  // So that the options of a rule for 0 blocks are checked too.
  if (selected.empty()) return ApplyOptions(rule, kRuleKeys, spare);
  bool eligible = false;
  for (LayerRecipe* layer : selected) {
    eligible = eligible || layer->can_quantize();
    ABSL_RETURN_IF_ERROR(ApplyOptions(rule, kRuleKeys, *layer));
  }
  if (eligible || rule.value("precision", "") == "bf16") return absl::OkStatus();
  return absl::InvalidArgumentError(
      "it matches only layers that always run in bf16: the head without \"head\": \"fp8\", or "
      "sizes that are not multiples of 16");
}

absl::Status ReadHead(const Json& settings, LayerRecipe& head) {
  if (!settings.contains("head")) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const int choice, ReadChoice("head", settings["head"], {"fp8", "bf16"}));
  head.allowed = choice == 0;
  const std::vector<int64_t>& shape = head.weight->shape;
  if (head.can_quantize() || !head.allowed) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "an fp8 head needs a vocab_size and a hidden_size that are multiples of 16, not ", shape[0],
      " and ", shape[1]));
}

}  // namespace

std::vector<LayerRecipe> DefaultLayerRecipes(std::vector<fsdp::UnitSpec>& units) {
  std::vector<LayerRecipe> layers;
  for (int block = 0; block + 2 < std::ssize(units); ++block) {
    for (fsdp::ParamSpec& param : units[block + 1].params) {
      if (param.group == models::kMatrixGroup) {
        layers.push_back({std::string(models::LayerOf(param.name)), block, &param});
      }
    }
  }
  layers.push_back({.name = "lm_head",
                    .weight = &models::HeadWeightOf(units),
                    .recipe = {.keep_bf16 = units.front().tied},
                    .allowed = false});
  return layers;
}

absl::Status ApplySettings(const Json& settings, std::string_view own_key,
                           std::vector<LayerRecipe>& layers) {
  for (LayerRecipe& layer : layers) {
    ABSL_RETURN_IF_ERROR(ApplyOptions(settings, {"precision", "layers", "head", own_key}, layer));
  }
  ABSL_RETURN_IF_ERROR(ReadHead(settings, layers.back()));
  const Json rules = settings.value("layers", Json::array());
  if (!rules.is_array() || rules.size() > kMaxRules) {
    return absl::InvalidArgumentError(
        absl::StrCat("layers must be a list of up to ", kMaxRules, " rules"));
  }
  for (size_t i = 0; i < rules.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        Within(absl::StrCat("rule ", i + 1, " of layers"), ApplyRule(rules[i], layers)));
  }
  return absl::OkStatus();
}

}  // namespace shard8::train
