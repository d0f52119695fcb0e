#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shard8::models {
namespace {

float Scale(float frequency, const Llama3RopeScaling& scaling) {
  const double turns = static_cast<double>(scaling.original_max_position_embeddings) * frequency /
                       (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0,
      1.0);
  return static_cast<float>(kept * frequency + (1 - kept) * frequency / scaling.factor);
}

}  // namespace

// Unscaled frequencies, and angles, are rounded to FP32 where Hugging Face rounds them.
std::vector<float> RopeTable(const LlamaConfig& config, int64_t length) {
  const int64_t dim = config.head_dim;
  std::vector<float> table(length * dim);
  for (int64_t i = 0; i < dim / 2; ++i) {
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(dim);
    float frequency = 1 / std::pow(static_cast<float>(config.rope_theta), exponent);
    if (config.rope_scaling) frequency = Scale(frequency, *config.rope_scaling);
    frequency /= static_cast<float>(config.linear_rope_factor.value_or(1));
    for (int64_t position = 0; position < length; ++position) {
      const float angle = static_cast<float>(position) * frequency;
      table[position * dim + i] = std::cos(angle);
      table[position * dim + dim / 2 + i] = std::sin(angle);
    }
  }
  return table;
}

}  // namespace shard8::models
