#include "models/workspace.h"

#include <algorithm>

#include "models/kernels.h"

namespace shard8::models {

int64_t CpuWorkspaceBytes(const LlamaConfig& config, const LlamaOptions& options, int threads) {
  const int64_t length = options.max_length;
  const int64_t tokens = options.max_sequences * length;
  // A narrow product widens both operands and its result.
  const int64_t widest =
      std::max({config.query_size(), config.intermediate_size, config.vocab_size});
  const int64_t product = tokens * (config.hidden_size + widest) + config.hidden_size * widest;
  // A thread of attention holds one head's keys and values, their gradients, and two tiles of
  // scores.
  const int64_t attention =
      std::min<int64_t>(threads, options.max_sequences * config.num_key_value_heads) *
      (4 * length * config.head_dim + 2 * 64 * (length + 16 + config.head_dim));
  return SizeOf(DType::kF32) * std::max({options.precision == Precision::kFp32 ? 0 : product,
                                         attention, threads * config.vocab_size});
}

int64_t GpuWorkspaceBytes(const LlamaConfig& config, const LlamaOptions& options) {
  constexpr int64_t kCublasWorkspace = 32 << 20;
  const int64_t width = SizeOf(ActivationType(options.precision));
  const int64_t length = options.max_length;
  const int64_t rows = length * config.num_attention_heads / config.num_key_value_heads;
  const int64_t items = std::clamp<int64_t>(kGpuScoreBudget / (rows * length), 1,
                                            options.max_sequences * config.num_key_value_heads);
  return kCublasWorkspace + items * 2 *
                                (rows * length * (SizeOf(DType::kF32) + width) +
                                 (rows + length) * config.head_dim * width);
}

}  // namespace shard8::models
