#include "models/workspace.h"

#include <algorithm>

#include "models/kernels.h"
#include "models/llama_layers.h"

namespace shard8::models {

int64_t CpuWorkspaceBytes(const LlamaConfig& config, absl::Span<const fsdp::UnitSpec> units,
                          const LlamaOptions& options, int threads) {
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
  return SizeOf(DType::kF32) * std::max({ActivationTypeOf(units) == DType::kF32 ? 0 : product,
                                         attention, threads * config.vocab_size});
}

int64_t GpuWorkspaceBytes(const LlamaConfig& config, absl::Span<const fsdp::UnitSpec> units,
                          const LlamaOptions& options) {
  constexpr int64_t kCublasWorkspace = 32 << 20;
  const int64_t width = SizeOf(ActivationTypeOf(units));
  const int64_t length = options.max_length;
  const int64_t rows = length * config.num_attention_heads / config.num_key_value_heads;
  const int64_t items = std::clamp<int64_t>(kGpuScoreBudget / (rows * length), 1,
                                            options.max_sequences * config.num_key_value_heads);
  int64_t scratch =
      items * 2 *
      (rows * length * (SizeOf(DType::kF32) + width) + (rows + length) * config.head_dim * width);
  // An emulated product decodes both operands.
  const int64_t tokens = options.max_sequences * length;
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      if (!IsFp8(param.dtype) || !param.recipe.emulate) continue;
      const auto [narrow, wide] = std::minmax(param.shape[0], param.shape[1]);
      scratch =
          std::max({scratch, width * wide * (tokens + narrow), width * tokens * (narrow + wide)});
    }
  }
  return kCublasWorkspace + scratch;
}

}  // namespace shard8::models
