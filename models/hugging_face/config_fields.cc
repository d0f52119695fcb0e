#include "models/hugging_face/config_fields.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "io/json.h"

namespace shard8::models::config_fields {
namespace {

using nlohmann::json;

// Settings of Llama and of the models that borrow its config, each with the values under which it
// changes nothing. Null is always one of them.
constexpr std::string_view kNeutralValues = R"({
    "hidden_act": ["silu", "swish"],
    "hidden_activation": ["silu", "swish"],
    "attention_bias": [false],
    "mlp_bias": [false],
    "bias": [false],
    "qkv_bias": [false],
    "attention_dropout": [0],
    "hidden_dropout": [0],
    "partial_rotary_factor": [1],
    "rope_interleaved": [false],
    "rope_traditional": [false],
    "no_rope_layers": [[]],
    "is_causal": [true],
    "is_encoder_decoder": [false],
    "add_cross_attention": [false],
    "pruned_heads": [{}],
    "use_qk_norm": [false],
    "qk_layernorm": [false],
    "num_experts": [0, 1],
    "num_local_experts": [0, 1],
    "embedding_multiplier": [1],
    "residual_multiplier": [1],
    "logits_scaling": [1],
    "attention_multiplier": [],
    "attention_chunk_size": [],
    "attn_logit_softcapping": [],
    "final_logit_softcapping": [],
    "clip_qkv": [],
    "quantization": [],
    "compression_config": [],
    "auto_map": [{}]})";

absl::Status Allow(std::string_view name, const json& value, const json& neutral) {
  if (std::find(neutral.begin(), neutral.end(), value) != neutral.end()) return absl::OkStatus();
  if (neutral.empty() || neutral[0].is_structured()) {
    return Invalid(name, " is set, but is not supported");
  }
  return Invalid(name, " is ", Show(value), ", but only ", Show(neutral[0]), " is supported");
}

}  // namespace

absl::StatusOr<json> ParseObject(std::string_view text) {
  absl::StatusOr<json> root = io::ParseJsonObject(text, "it");
  if (!root.ok()) return Invalid(root.status().message());
  return root;
}

const json* Find(const json& object, const char* name) {
  const auto field = object.find(name);
  return field == object.end() || field->is_null() ? nullptr : &*field;
}

std::string Show(const json& value) {
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 60);
}

absl::StatusOr<int64_t> ToInteger(const json& value, const char* name) {
  if (value.is_number()) {
    const auto number = value.get<double>();
    if (number == std::floor(number) && std::abs(number) < 1e15) {
      return static_cast<int64_t>(number);
    }
  }
  return Invalid(name, " must be a whole number, not ", Show(value));
}

absl::Status Read(const json& object, const char* name, int64_t& to) {
  const json* value = Find(object, name);
  if (value == nullptr) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(to, ToInteger(*value, name));
  return absl::OkStatus();
}

absl::Status Read(const json& object, const char* name, double& to) {
  const json* value = Find(object, name);
  if (value == nullptr) return absl::OkStatus();
  if (!value->is_number()) return Invalid(name, " must be a number, not ", Show(*value));
  to = value->get<double>();
  return absl::OkStatus();
}

absl::Status Read(const json& object, const char* name, bool& to) {
  const json* value = Find(object, name);
  if (value == nullptr) return absl::OkStatus();
  if (!value->is_boolean()) return Invalid(name, " must be true or false, not ", Show(*value));
  to = value->get<bool>();
  return absl::OkStatus();
}

absl::Status AllowEach(const json& root, const char* name, const json& allowed) {
  const json* list = Find(root, name);
  if (list == nullptr) return absl::OkStatus();
  if (!list->is_array()) return Invalid(name, " must be an array, not ", Show(*list));
  for (const json& value : *list) {
    if (std::ranges::find(allowed, value) != allowed.end()) continue;
    return Invalid("an entry of ", name, " is ", Show(value),
                   ", but only these are supported: ", allowed.dump());
  }
  return absl::OkStatus();
}

absl::Status RefuseUnless(const json& root, const json& neutral_values) {
  for (const auto& [name, neutral] : neutral_values.items()) {
    if (const json* value = Find(root, name.c_str()); value != nullptr) {
      ABSL_RETURN_IF_ERROR(Allow(name, *value, neutral));
    }
  }
  return absl::OkStatus();
}

absl::Status RefuseOtherFeatures(const json& root, const json& own_keys) {
  json neutral_values = json::parse(kNeutralValues);
  for (const auto& [name, value] : own_keys.items()) neutral_values.erase(name);
  return RefuseUnless(root, neutral_values);
}

}  // namespace shard8::models::config_fields
