#ifndef SHARD8_MODELS_WORKSPACE_H_
#define SHARD8_MODELS_WORKSPACE_H_

#include <cstdint>

#include "absl/types/span.h"
#include "device/arena.h"
#include "fp8/tensor.h"
#include "fsdp/pass.h"
#include "models/kernels.h"
#include "models/llama_spec.h"

namespace shard8::models {

// Sequences of one length, as U32 in device memory. The host cannot check them there, so the caller
// must: every token is below the vocabulary's size.
struct Batch {
  View tokens;
  View targets;  // The token after each.
  int64_t length = 0;
};

// One layer's turn with one batch.
struct Call {
  Stream& stream;
  fsdp::Pass& pass;
  fsdp::Pass* table = nullptr;  // For a head that is tied to the embedding.
  const Batch& batch;
  bool trains_without_backward = false;
  bool paused = false;  // A backward pass then leaves out the weight gradients.

  int64_t tokens() const { return batch.tokens.count; }
};

// The temporaries that all layers of a rank take turns with, and the arena for their activations.
// Views may be longer than a batch needs.
struct Workspace {
  // With no device, it only counts memory.
  Workspace(const LlamaConfig& config, absl::Span<const fsdp::UnitSpec> units,
            const LlamaOptions& options, Device* device, DeviceKind kind);
  absl::Status Start(Stream& stream);

  View New(DType type, int64_t count) { return arena.New(type, count, Purpose::kActivations); }
  // A row of activations for each token.
  View NewRows(int64_t width) { return New(dtype, max_tokens * width); }
  AttentionShape ShapeOf(int64_t sequences, int64_t length) const {
    return {sequences, length, config.num_attention_heads, config.num_key_value_heads,
            config.head_dim};
  }

  const LlamaConfig config;
  const LlamaOptions options;
  const DType dtype;
  const int64_t max_tokens;
  const Kernels* kernels = nullptr;
  BufferArena arena;
  int64_t scratch_bytes = 0;  // The most that any kernel takes from the stream.
  View rope_table;
  View residual_gradient;
  // An input of FP8 layers on its way to the cast, or the gradient of any linear layer's input.
  View temporary;
  fp8::Tensor temporary_cast;  // Of any FP8 layer's input or output gradient.
  Qkv qkv_gradients;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_WORKSPACE_H_
