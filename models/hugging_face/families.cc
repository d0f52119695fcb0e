#include "models/hugging_face/families.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "models/hugging_face/config_fields.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

using config_fields::Find;
using config_fields::Invalid;
using config_fields::Read;
using config_fields::Show;
using nlohmann::json;

// Which layers get an enabled window, unless `layer_types` says.
enum class Windowed : uint8_t { kAll, kFromMaxWindowLayers, kWithoutRope };

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  // What absent keys mean in `transformers`, where that is not `LlamaConfig`'s default. The family
  // has the optional features whose keys are here.
  std::string_view defaults;
  Windowed windowed = Windowed::kAll;
  bool qkv_bias = false;  // Whatever the config says.
  bool qk_norm = false;
};

constexpr std::array kFamilies = {
    Family{"llama", "LlamaForCausalLM",
           R"({"attention_bias": false, "mlp_bias": false, "use_sliding_window": true})"},
    Family{"mistral", "MistralForCausalLM",
           R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
               "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
               "max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2,
               "sliding_window": 4096})"},
    Family{.model_type = "qwen2",
           .architecture = "Qwen2ForCausalLM",
           .defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
               "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
               "max_position_embeddings": 32768, "attention_bias": false,
               "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})",
           .windowed = Windowed::kFromMaxWindowLayers,
           .qkv_bias = true},
    Family{.model_type = "qwen3",
           .architecture = "Qwen3ForCausalLM",
           .defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
               "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
               "head_dim": 128, "max_position_embeddings": 32768, "attention_bias": false,
               "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})",
           .windowed = Windowed::kFromMaxWindowLayers,
           .qk_norm = true},
    Family{.model_type = "smollm3",
           .architecture = "SmolLM3ForCausalLM",
           .defaults = R"({"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
               "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
               "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true,
               "pad_token_id": 128004, "bos_token_id": 128000, "eos_token_id": 128001,
               "attention_bias": false, "mlp_bias": false, "use_sliding_window": false,
               "no_rope_layers": null, "no_rope_layer_interval": 4})",
           .windowed = Windowed::kWithoutRope},
};

// For these, null means none, or as many key heads as heads. Any other null counts as absent.
constexpr auto kNullable =
    std::to_array<std::string_view>({"num_key_value_heads", "sliding_window", "tie_word_embeddings",
                                     "pad_token_id", "bos_token_id", "eos_token_id"});

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";

absl::StatusOr<Family> FamilyOf(const json& root) {
  const json* type = Find(root, "model_type");
  std::vector<std::string_view> names;
  for (const Family& family : kFamilies) {
    if (type == nullptr || *type == family.model_type) return family;
    names.push_back(family.model_type);
  }
  return Invalid("model_type is ", Show(*type),
                 ", but only these are supported: ", absl::StrJoin(names, ", "));
}

// If the key has a list, `layers` becomes those whose entry is `marked`.
absl::Status ReadLayers(const json& root, const char* name, int64_t count, const json& marked,
                        const json& other, std::set<int64_t>& layers) {
  const json* list = Find(root, name);
  if (list == nullptr) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(config_fields::AllowEach(root, name, json::array({other, marked})));
  if (std::ssize(*list) < count) {
    return Invalid(name, " has ", list->size(), " entries, but num_hidden_layers is ", count);
  }
  layers.clear();
  for (int64_t layer = 0; layer < count; ++layer) {
    if ((*list)[layer] == marked) layers.insert(layer);
  }
  return absl::OkStatus();
}

json ListOf(int64_t count, const std::set<int64_t>& layers, const json& marked, const json& other) {
  json list = json::array();
  for (int64_t layer = 0; layer < count; ++layer) {
    list.push_back(layers.contains(layer) ? marked : other);
  }
  return list;
}

// Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
absl::Status ReadLayersWithoutRope(const json& root, LlamaConfig& config) {
  int64_t interval = 0;
  ABSL_RETURN_IF_ERROR(Read(root, "no_rope_layer_interval", interval));
  if (interval < 1) return Invalid("no_rope_layer_interval must be at least 1");
  for (int64_t layer = interval - 1; layer < config.num_hidden_layers; layer += interval) {
    config.layers_without_rope.insert(layer);
  }
  return ReadLayers(root, "no_rope_layers", config.num_hidden_layers, 0, 1,
                    config.layers_without_rope);
}

absl::Status ReadWindow(const json& root, Windowed rule, bool enabled, LlamaConfig& config) {
  enabled = enabled && Find(root, "sliding_window") != nullptr;
  int64_t first = 0;
  if (rule == Windowed::kFromMaxWindowLayers) {
    ABSL_RETURN_IF_ERROR(Read(root, "max_window_layers", first));
  }
  for (int64_t layer = 0; enabled && layer < config.num_hidden_layers; ++layer) {
    if (rule == Windowed::kWithoutRope ? config.layers_without_rope.contains(layer)
                                       : layer >= first) {
      config.windowed_layers.insert(layer);
    }
  }
  ABSL_RETURN_IF_ERROR(ReadLayers(root, "layer_types", config.num_hidden_layers, kSliding, kFull,
                                  config.windowed_layers));
  if (config.windowed_layers.empty()) return absl::OkStatus();
  if (!enabled) return Invalid("layer_types has ", kSliding, ", but no sliding_window is in use");
  ABSL_RETURN_IF_ERROR(Read(root, "sliding_window", config.sliding_window));
  return config.sliding_window > 0 ? absl::OkStatus()
                                   : Invalid("sliding_window must be at least 1, or null");
}

}  // namespace

absl::Status CompleteForFamily(json& root) {
  // The type comes first, since it explains whatever else differs.
  ABSL_ASSIGN_OR_RETURN(const Family family, FamilyOf(root));
  const json defaults = json::parse(family.defaults);
  ABSL_RETURN_IF_ERROR(config_fields::RefuseOtherFeatures(root, defaults));
  for (const auto& [key, value] : defaults.items()) {
    const bool is_given = std::ranges::count(kNullable, key) > 0
                              ? root.contains(key)
                              : Find(root, key.c_str()) != nullptr;
    if (!is_given) root[key] = value;
  }
  json names = json::array({family.architecture});
  if (family.model_type == "llama") names.push_back("LLaMAForCausalLM");
  return config_fields::AllowEach(root, "architectures", names);
}

absl::Status ReadFamily(const json& root, LlamaConfig& config) {
  ABSL_ASSIGN_OR_RETURN(const Family family, FamilyOf(root));
  const json defaults = json::parse(family.defaults);
  const auto read = [&](const char* name, bool& to) {
    return defaults.contains(name) ? Read(root, name, to) : absl::OkStatus();
  };
  config.model_type = family.model_type;
  config.qk_norm = family.qk_norm;
  ABSL_RETURN_IF_ERROR(read("mlp_bias", config.mlp_bias));
  if (!family.qkv_bias) {
    ABSL_RETURN_IF_ERROR(read("attention_bias", config.output_bias));
  }
  config.qkv_bias = family.qkv_bias || config.output_bias;
  if (defaults.contains("no_rope_layers")) {
    ABSL_RETURN_IF_ERROR(ReadLayersWithoutRope(root, config));
  }
  bool uses_window = true;
  ABSL_RETURN_IF_ERROR(read("use_sliding_window", uses_window));
  return ReadWindow(root, family.windowed, uses_window, config);
}

void WriteFamily(const LlamaConfig& config, nlohmann::ordered_json& root) {
  const Family family = FamilyOf({{"model_type", config.model_type}}).value_or(kFamilies[0]);
  const json defaults = json::parse(family.defaults);
  const int64_t layers = config.num_hidden_layers;
  root["architectures"] = json::array({family.architecture});
  root["model_type"] = family.model_type;
  if (config.output_bias) root["attention_bias"] = true;
  if (config.mlp_bias) root["mlp_bias"] = true;
  if (defaults.contains("no_rope_layers")) {
    root["no_rope_layers"] = ListOf(layers, config.layers_without_rope, 0, 1);
  }
  const bool has_switch = defaults.contains("use_sliding_window");
  if (config.windowed_layers.empty()) {
    if (!has_switch) root["sliding_window"] = nullptr;
    return;
  }
  root["sliding_window"] = config.sliding_window;
  if (has_switch) root["use_sliding_window"] = true;
  // `transformers` takes a Mistral that has this list for another model.
  if (family.windowed != Windowed::kAll || std::ssize(config.windowed_layers) < layers) {
    root["layer_types"] = ListOf(layers, config.windowed_layers, kSliding, kFull);
  }
}

}  // namespace shard8::models
