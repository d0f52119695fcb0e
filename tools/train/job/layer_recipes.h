// The recipe of each linear layer, as the settings of an --fp8_config file change it.

#ifndef SHARD8_TOOLS_TRAIN_JOB_LAYER_RECIPES_H_
#define SHARD8_TOOLS_TRAIN_JOB_LAYER_RECIPES_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "fp8/linear.h"
#include "fsdp/spec.h"
#include "tools/train/job/recipe_json.h"

namespace shard8::train {

struct LayerRecipe {
  bool can_quantize() const {
    return allowed && fp8::SupportsWeight(weight->shape[0], weight->shape[1]);
  }
  bool quantized() const { return can_quantize() && !in_bf16 && recipe.quantizes(); }

  std::string name;
  std::optional<int> block;  // None for the head.
  fsdp::ParamSpec* weight = nullptr;
  fp8::Recipe recipe;
  bool allowed = true;   // For the head, by the key `head`.
  bool in_bf16 = false;  // By the key `precision`.
};

// Those of a Llama, with the default settings. The head's is the last.
std::vector<LayerRecipe> DefaultLayerRecipes(std::vector<fsdp::UnitSpec>& units);

// Applies the options of a file's top level or of one of its phases to all layers, and then its
// rules. `own_key` is the one other key that it may have.
absl::Status ApplySettings(const Json& settings, std::string_view own_key,
                           std::vector<LayerRecipe>& layers);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_LAYER_RECIPES_H_
