#include "models/llama_config.h"

#include <array>
#include <cmath>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "models/input_file.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

using nlohmann::json;

constexpr int64_t kMaxConfigBytes = 1 << 20;

struct SizeField {
  const char* name;
  int64_t LlamaConfig::* member;
  int64_t max;
  bool required;
};

constexpr std::array kSizes = {
    SizeField{"vocab_size", &LlamaConfig::vocab_size, 1 << 24, true},
    SizeField{"hidden_size", &LlamaConfig::hidden_size, 1 << 18, true},
    SizeField{"intermediate_size", &LlamaConfig::intermediate_size, 1 << 20, true},
    SizeField{"num_hidden_layers", &LlamaConfig::num_hidden_layers, 1 << 14, true},
    SizeField{"num_attention_heads", &LlamaConfig::num_attention_heads, 1 << 12, true},
    SizeField{"num_key_value_heads", &LlamaConfig::num_key_value_heads, 1 << 12, false},
    SizeField{"head_dim", &LlamaConfig::head_dim, 1 << 12, false},
    SizeField{"max_position_embeddings", &LlamaConfig::max_position_embeddings, 1 << 30, false},
};

constexpr std::array kReals = {
    std::pair{"rms_norm_eps", &LlamaConfig::rms_norm_eps},
    std::pair{"rope_theta", &LlamaConfig::rope_theta},
    std::pair{"initializer_range", &LlamaConfig::initializer_range},
};

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Null means absent, as it does to Hugging Face.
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

absl::Status ReadReal(const json& object, const char* name, double& to) {
  const json* value = Find(object, name);
  if (value == nullptr) return absl::OkStatus();
  if (!value->is_number()) return Invalid(name, " must be a number, not ", Show(*value));
  to = value->get<double>();
  return absl::OkStatus();
}

absl::Status Require(const json& object, const char* name, const json& supported) {
  const json* value = Find(object, name);
  if (value == nullptr || *value == supported) return absl::OkStatus();
  return Invalid(name, " is ", Show(*value), ", but only ", Show(supported), " is supported");
}

// Transformers 5 writes `rope_parameters`; earlier versions wrote `rope_scaling` beside the theta.
absl::Status ReadRope(const json& root, LlamaConfig& config) {
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const json* rope = Find(root, name);
    if (rope == nullptr) continue;
    if (!rope->is_object()) return Invalid(name, " must be an object, not ", Show(*rope));
    for (const char* key : {"rope_type", "type"}) {
      if (const absl::Status status = Require(*rope, key, "default"); !status.ok()) {
        return Invalid(name, ".", status.message());
      }
    }
    ABSL_RETURN_IF_ERROR(Require(*rope, "partial_rotary_factor", 1));
    ABSL_RETURN_IF_ERROR(ReadReal(*rope, "rope_theta", config.rope_theta));
  }
  return absl::OkStatus();
}

absl::Status RefuseOtherModels(const json& root) {
  ABSL_RETURN_IF_ERROR(Require(root, "model_type", "llama"));
  ABSL_RETURN_IF_ERROR(Require(root, "hidden_act", "silu"));
  ABSL_RETURN_IF_ERROR(Require(root, "attention_bias", false));
  ABSL_RETURN_IF_ERROR(Require(root, "mlp_bias", false));
  ABSL_RETURN_IF_ERROR(Require(root, "partial_rotary_factor", 1));
  return Require(root, "attention_dropout", 0);
}

absl::Status ReadSizes(const json& root, LlamaConfig& config) {
  for (const SizeField& field : kSizes) {
    if (const json* value = Find(root, field.name); value != nullptr) {
      ABSL_ASSIGN_OR_RETURN(config.*field.member, ToInteger(*value, field.name));
    } else if (field.required) {
      return Invalid(field.name, " is missing");
    }
  }
  if (Find(root, "num_key_value_heads") == nullptr) {
    config.num_key_value_heads = config.num_attention_heads;
  }
  if (Find(root, "head_dim") == nullptr && config.num_attention_heads > 0) {
    if (config.hidden_size > 0 && config.hidden_size % config.num_attention_heads != 0) {
      return Invalid("hidden_size must be a multiple of num_attention_heads, or head_dim be given");
    }
    config.head_dim = config.hidden_size / config.num_attention_heads;
  }
  if (const json* pad = Find(root, "pad_token_id"); pad != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const int64_t id, ToInteger(*pad, "pad_token_id"));
    config.pad_token_id = id < 0 ? id + config.vocab_size : id;  // As in torch.nn.Embedding.
  }
  return absl::OkStatus();
}

}  // namespace

int64_t LlamaConfig::parameter_count() const {
  const int64_t block = 2 * (query_size() + key_size()) + 3 * intermediate_size + 2;
  return hidden_size * (num_hidden_layers * block + (tie_word_embeddings ? 1 : 2) * vocab_size + 1);
}

absl::Status CheckConfig(const LlamaConfig& config) {
  for (const SizeField& field : kSizes) {
    if (const int64_t value = config.*field.member; value < 1 || value > field.max) {
      return Invalid(field.name, " must be from 1 to ", field.max, ", not ", value);
    }
  }
  for (const auto& [name, member] : kReals) {
    if (!std::isnormal(static_cast<float>(config.*member)) || config.*member < 0) {
      return Invalid(name, " must be a positive FP32 number, not ", config.*member);
    }
  }
  if (config.num_attention_heads % config.num_key_value_heads != 0) {
    return Invalid("num_attention_heads must be a multiple of num_key_value_heads");
  }
  if (config.head_dim % 2 != 0) {
    return Invalid("head_dim is ", config.head_dim, ", but RoPE needs an even one");
  }
  if (const int64_t pad = config.pad_token_id.value_or(0); pad < 0 || pad >= config.vocab_size) {
    return Invalid("pad_token_id is outside the vocabulary");
  }
  return absl::OkStatus();
}

absl::StatusOr<LlamaConfig> ParseConfig(std::string_view text) {
  json root;
  try {
    root = json::parse(text);
  } catch (const json::exception& error) {
    const std::string_view message = error.what();  // After a code in brackets.
    return Invalid("not valid JSON: ", message.substr(message.find(' ') + 1, 200));
  }
  if (!root.is_object()) return Invalid("expected a JSON object, not ", Show(root));
  LlamaConfig config;
  ABSL_RETURN_IF_ERROR(RefuseOtherModels(root));
  ABSL_RETURN_IF_ERROR(ReadSizes(root, config));
  for (const auto& [name, member] : kReals) {
    ABSL_RETURN_IF_ERROR(ReadReal(root, name, config.*member));
  }
  if (const json* tie = Find(root, "tie_word_embeddings"); tie != nullptr) {
    if (!tie->is_boolean()) {
      return Invalid("tie_word_embeddings must be true or false, not ", Show(*tie));
    }
    config.tie_word_embeddings = tie->get<bool>();
  }
  ABSL_RETURN_IF_ERROR(ReadRope(root, config));
  ABSL_RETURN_IF_ERROR(CheckConfig(config));
  return config;
}

absl::StatusOr<LlamaConfig> ReadConfig(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, kMaxConfigBytes));
  absl::StatusOr<LlamaConfig> config = ParseConfig(text);
  if (!config.ok()) return Invalid(path.string(), ": ", config.status().message());
  return config;
}

std::optional<LlamaConfig> NamedConfig(std::string_view name) {
  const auto sized = [](int hidden, int intermediate, int layers, int heads, int key_heads) {
    return LlamaConfig{.vocab_size = 256,
                       .hidden_size = hidden,
                       .intermediate_size = intermediate,
                       .num_hidden_layers = layers,
                       .num_attention_heads = heads,
                       .num_key_value_heads = key_heads,
                       .head_dim = hidden / heads,
                       .max_position_embeddings = 1024,
                       .rms_norm_eps = 1e-5};
  };
  if (name == "tiny") return sized(128, 384, 4, 4, 2);
  if (name == "small") return sized(256, 768, 4, 4, 2);
  if (name == "wide") return sized(768, 2048, 8, 12, 4);
  return std::nullopt;
}

std::string ConfigText(const LlamaConfig& config) {
  using Json = nlohmann::ordered_json;
  const Json json = {{"model_type", "llama"},
                     {"vocab_size", config.vocab_size},
                     {"hidden_size", config.hidden_size},
                     {"intermediate_size", config.intermediate_size},
                     {"num_hidden_layers", config.num_hidden_layers},
                     {"num_attention_heads", config.num_attention_heads},
                     {"num_key_value_heads", config.num_key_value_heads},
                     {"head_dim", config.head_dim},
                     {"max_position_embeddings", config.max_position_embeddings},
                     {"rms_norm_eps", config.rms_norm_eps},
                     {"rope_theta", config.rope_theta},
                     {"initializer_range", config.initializer_range},
                     {"tie_word_embeddings", config.tie_word_embeddings},
                     {"pad_token_id", config.pad_token_id ? Json(*config.pad_token_id) : Json()}};
  return json.dump(2) + "\n";
}

}  // namespace shard8::models
