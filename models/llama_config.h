#ifndef SHARD8_MODELS_LLAMA_CONFIG_H_
#define SHARD8_MODELS_LLAMA_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shard8::models {

// The fields of Hugging Face's LlamaConfig that shape the model, with its names and defaults.
struct LlamaConfig {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t num_hidden_layers = 0;
  int64_t num_attention_heads = 0;
  int64_t num_key_value_heads = 0;
  int64_t head_dim = 0;
  int64_t max_position_embeddings = 2048;
  double rms_norm_eps = 1e-6;
  double rope_theta = 10000;
  double initializer_range = 0.02;
  bool tie_word_embeddings = false;
  std::optional<int64_t> pad_token_id;  // Its embedding gets no gradient.

  int64_t query_size() const { return num_attention_heads * head_dim; }
  int64_t key_size() const { return num_key_value_heads * head_dim; }
  int64_t parameter_count() const;

  friend bool operator==(const LlamaConfig&, const LlamaConfig&) = default;
};

// Says which field is out of range, if any.
absl::Status CheckConfig(const LlamaConfig& config);

// Reads the text of a config.json. A setting that would make another model than this one computes,
// such as a bias, is an error; fields that do not affect training are ignored.
absl::StatusOr<LlamaConfig> ParseConfig(std::string_view text);
absl::StatusOr<LlamaConfig> ReadConfig(const std::filesystem::path& path);

// As a config.json that `ParseConfig` reads back.
std::string ConfigText(const LlamaConfig& config);

// "tiny", "small" or "wide", whose tokens are bytes.
std::optional<LlamaConfig> NamedConfig(std::string_view name);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_CONFIG_H_
