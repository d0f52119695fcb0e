#include "models/hugging_face/config.h"

#include <array>
#include <cfloat>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "io/input_file.h"
#include "io/json.h"
#include "models/hugging_face/config_fields.h"
#include "models/hugging_face/families.h"
#include "models/hugging_face/quantization.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

using config_fields::Find;
using config_fields::Invalid;
using config_fields::kMaxConfigBytes;
using config_fields::Read;
using config_fields::Show;
using config_fields::ToInteger;
using nlohmann::json;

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

constexpr std::array kScalingFactors = {
    std::pair{"factor", &Llama3RopeScaling::factor},
    std::pair{"low_freq_factor", &Llama3RopeScaling::low_freq_factor},
    std::pair{"high_freq_factor", &Llama3RopeScaling::high_freq_factor},
};
constexpr const char* kOriginalLength = "original_max_position_embeddings";

absl::Status CheckPositive(const char* name, double value) {
  if (value >= FLT_MIN && value <= FLT_MAX) return absl::OkStatus();
  return Invalid(name, " must be a positive FP32 number, not ", value);
}

absl::Status CheckScaling(const Llama3RopeScaling& scaling) {
  for (const auto& [name, member] : kScalingFactors) {
    ABSL_RETURN_IF_ERROR(CheckPositive(name, scaling.*member));
  }
  if (scaling.factor < 1) return Invalid("factor must be at least 1, not ", scaling.factor);
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    return Invalid("high_freq_factor must be above low_freq_factor");
  }
  if (scaling.original_max_position_embeddings >= 1) return absl::OkStatus();
  return Invalid(kOriginalLength, " must be at least 1");
}

// Removes from `rope` what it uses, so that the rest can be refused.
absl::StatusOr<Llama3RopeScaling> TakeScaling(json& rope, int64_t default_length) {
  Llama3RopeScaling scaling = {.original_max_position_embeddings = default_length};
  for (const auto& [name, member] : kScalingFactors) {
    if (Find(rope, name) == nullptr) return Invalid(name, " is missing");
    ABSL_RETURN_IF_ERROR(Read(rope, name, scaling.*member));
    rope.erase(name);
  }
  ABSL_RETURN_IF_ERROR(Read(rope, kOriginalLength, scaling.original_max_position_embeddings));
  rope.erase(kOriginalLength);
  ABSL_RETURN_IF_ERROR(CheckScaling(scaling));
  return scaling;
}

// Every key here bears on what is computed, so an unknown one is an error. Errors begin with a key.
absl::Status ReadRopeObject(json rope, LlamaConfig& config) {
  const char* type_key = Find(rope, "rope_type") != nullptr ? "rope_type" : "type";
  const json type = Find(rope, type_key) != nullptr ? rope[type_key] : "default";
  if (type == "llama3") {
    ABSL_ASSIGN_OR_RETURN(config.rope_scaling, TakeScaling(rope, config.max_position_embeddings));
  } else if (type == "linear") {
    if (Find(rope, "factor") == nullptr) return Invalid("factor is missing");
    double& factor = config.linear_rope_factor.emplace();
    ABSL_RETURN_IF_ERROR(Read(rope, "factor", factor));
    ABSL_RETURN_IF_ERROR(CheckPositive("factor", factor));
    rope.erase("factor");
  } else if (type != "default") {
    return Invalid(type_key, " is ", Show(type),
                   R"(, but only "default", "linear" and "llama3" are supported)");
  }
  ABSL_RETURN_IF_ERROR(Read(rope, "rope_theta", config.rope_theta));
  for (const auto& [key, value] : rope.items()) {
    if (value.is_null() || key == "rope_theta" || (key == "partial_rotary_factor" && value == 1) ||
        ((key == "rope_type" || key == "type") && value == type)) {
      continue;
    }
    return Invalid(absl::CHexEscape(key.substr(0, 60)), " is ", Show(value),
                   ", which is not supported with the type ", Show(type));
  }
  return absl::OkStatus();
}

// Transformers 5 writes `rope_parameters`; earlier versions wrote `rope_scaling` beside the theta.
// Versions differ in which they obey, so a config with both must say the same in each.
absl::Status ReadRope(const json& root, LlamaConfig& config) {
  std::vector<LlamaConfig> readings;
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const json* rope = Find(root, name);
    if (rope == nullptr) continue;
    if (!rope->is_object()) return Invalid(name, " must be an object, not ", Show(*rope));
    if (rope->empty()) continue;
    const absl::Status status = ReadRopeObject(*rope, readings.emplace_back(config));
    if (!status.ok()) return Invalid(name, ".", status.message());
  }
  if (readings.empty()) return absl::OkStatus();
  if (readings.front() != readings.back()) {
    return Invalid("rope_scaling (with rope_theta) and rope_parameters disagree; keep one");
  }
  config = readings.front();
  // As in Transformers 5, one beside the object wins.
  return config.rope_scaling
             ? Read(root, kOriginalLength, config.rope_scaling->original_max_position_embeddings)
             : absl::OkStatus();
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
  return absl::OkStatus();
}

absl::Status ReadTokenIds(const json& root, LlamaConfig& config) {
  if (const json* bos = Find(root, "bos_token_id"); bos != nullptr) {
    ABSL_ASSIGN_OR_RETURN(config.bos_token_id, ToInteger(*bos, "bos_token_id"));
  }
  if (const json* eos = Find(root, "eos_token_id"); eos != nullptr) {
    for (const json& id : eos->is_array() ? *eos : json::array({*eos})) {
      ABSL_ASSIGN_OR_RETURN(config.eos_token_ids.emplace_back(), ToInteger(id, "eos_token_id"));
    }
  }
  if (const json* pad = Find(root, "pad_token_id"); pad != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const int64_t id, ToInteger(*pad, "pad_token_id"));
    config.pad_token_id = id < 0 ? id + config.vocab_size : id;  // As in torch.nn.Embedding.
  }
  return absl::OkStatus();
}

absl::Status CheckConfig(const LlamaConfig& config) {
  for (const SizeField& field : kSizes) {
    if (const int64_t value = config.*field.member; value < 1 || value > field.max) {
      return Invalid(field.name, " must be from 1 to ", field.max, ", not ", value);
    }
  }
  for (const auto& [name, member] : kReals) {
    ABSL_RETURN_IF_ERROR(CheckPositive(name, config.*member));
  }
  if (config.rope_scaling) {
    const absl::Status status = CheckScaling(*config.rope_scaling);
    if (!status.ok()) return Invalid("rope_scaling.", status.message());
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

}  // namespace

absl::StatusOr<LlamaConfig> ParseConfig(std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(json root, config_fields::ParseObject(text));
  ABSL_RETURN_IF_ERROR(CompleteForFamily(root));
  ABSL_RETURN_IF_ERROR(ReadQuantization(root).status());
  LlamaConfig config;
  ABSL_RETURN_IF_ERROR(ReadSizes(root, config));
  ABSL_RETURN_IF_ERROR(ReadTokenIds(root, config));
  for (const auto& [name, member] : kReals) ABSL_RETURN_IF_ERROR(Read(root, name, config.*member));
  ABSL_RETURN_IF_ERROR(Read(root, "tie_word_embeddings", config.tie_word_embeddings));
  ABSL_RETURN_IF_ERROR(ReadRope(root, config));
  ABSL_RETURN_IF_ERROR(CheckConfig(config));
  ABSL_RETURN_IF_ERROR(ReadFamily(root, config));
  return config;
}

absl::StatusOr<LlamaConfig> ReadConfig(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, io::ReadWholeFile(path, kMaxConfigBytes));
  absl::StatusOr<LlamaConfig> config = ParseConfig(text);
  if (!config.ok()) return Invalid(path.string(), ": ", config.status().message());
  return config;
}

absl::StatusOr<std::optional<Quantization>> ReadFolderQuantization(
    const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  if (!io::Exists(path)) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const json root, io::ReadJsonObject(path, kMaxConfigBytes));
  absl::StatusOr<std::optional<Quantization>> quantization = ReadQuantization(root);
  if (!quantization.ok()) return Invalid(path.string(), ": ", quantization.status().message());
  return quantization;
}

std::string ConfigText(const LlamaConfig& config) {
  using Json = nlohmann::ordered_json;
  Json root;
  WriteFamily(config, root);
  for (const SizeField& field : kSizes) root[field.name] = config.*field.member;
  for (const auto& [name, member] : kReals) root[name] = config.*member;
  if (config.rope_scaling) {
    Json& rope = root["rope_scaling"];
    rope["rope_type"] = "llama3";
    for (const auto& [name, member] : kScalingFactors) rope[name] = *config.rope_scaling.*member;
    rope[kOriginalLength] = config.rope_scaling->original_max_position_embeddings;
  }
  if (config.linear_rope_factor) {
    root["rope_scaling"] = {{"rope_type", "linear"}, {"factor", *config.linear_rope_factor}};
  }
  root["tie_word_embeddings"] = config.tie_word_embeddings;
  // Left out, these would mean the tokens of the family's first model.
  root["pad_token_id"] = config.pad_token_id ? Json(*config.pad_token_id) : Json();
  root["bos_token_id"] = config.bos_token_id ? Json(*config.bos_token_id) : Json();
  const std::vector<int64_t>& eos = config.eos_token_ids;
  root["eos_token_id"] = eos.empty() ? Json() : eos.size() == 1 ? Json(eos[0]) : Json(eos);
  return root.dump(2) + "\n";
}

}  // namespace shard8::models
