#ifndef SHARD8_MODELS_LLAMA_CONFIG_H_
#define SHARD8_MODELS_LLAMA_CONFIG_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace shard8::models {

// The `llama3` type of RoPE. A frequency that makes fewer than `low_freq_factor` turns over the
// original context is divided by `factor`, one that makes more than `high_freq_factor` is kept, and
// those between are blended.
struct Llama3RopeScaling {
  double factor = 0;
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  int64_t original_max_position_embeddings = 0;

  friend bool operator==(const Llama3RopeScaling&, const Llama3RopeScaling&) = default;
};

// The fields of Hugging Face's LlamaConfig that shape the model, with its names and defaults, and
// then those in which Llama's relatives differ from it.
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
  std::optional<Llama3RopeScaling> rope_scaling;
  // Training does not use these, but an exported model needs them to generate text.
  std::optional<int64_t> bos_token_id;
  std::vector<int64_t> eos_token_ids;

  std::string model_type = "llama";  // Only for files. The other fields say what is computed.
  std::optional<double> linear_rope_factor;  // Divides every frequency.
  bool qkv_bias = false;
  bool output_bias = false;  // Of attention's last layer.
  bool mlp_bias = false;
  bool qk_norm = false;  // An RMS norm of each query and key head, before RoPE.
  std::set<int64_t> layers_without_rope;
  // In these layers a query sees only the last `sliding_window` keys. No kernel has such a window,
  // so sequences may not be longer.
  std::set<int64_t> windowed_layers;
  int64_t sliding_window = 0;

  int64_t query_size() const { return num_attention_heads * head_dim; }
  int64_t key_size() const { return num_key_value_heads * head_dim; }
  int64_t parameter_count() const;

  friend bool operator==(const LlamaConfig&, const LlamaConfig&) = default;
};

// "tiny", "small" or "wide", whose tokens are bytes.
std::optional<LlamaConfig> NamedConfig(std::string_view name);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_CONFIG_H_
