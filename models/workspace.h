#ifndef SHARD8_MODELS_WORKSPACE_H_
#define SHARD8_MODELS_WORKSPACE_H_

#include <array>
#include <cstdint>
#include <memory>

#include "absl/types/span.h"
#include "device/arena.h"
#include "fp8/tensor.h"
#include "fsdp/pass.h"
#include "models/fused_attention.h"
#include "models/kernels.h"
#include "models/llama_spec.h"

namespace shard8::models {

// Sequences of one length, as U32 in device memory. The host cannot check them there, so the caller
// must: every token is below the vocabulary's size.
struct Batch {
  View tokens;
  View targets;  // The token after each, or `kNoTarget`.
  int64_t length = 0;
  double loss_divisor = 1;  // The batch's loss is the sum of its tokens' losses over this.
};

// A block that recomputes its activations runs its forward in `kBackward`.
enum class Phase : uint8_t { kEvaluation, kForward, kBackward };

// One layer's turn with one batch, or with a chunk of its tokens.
struct Call {
  Stream& stream;
  fsdp::Pass* pass = nullptr;
  fsdp::Pass* table = nullptr;  // For a head that is tied to the embedding.
  Batch batch;
  float* loss = nullptr;  // The head adds the batch's loss to it.
  Phase phase = Phase::kEvaluation;
  bool paused = false;  // A backward pass then leaves out the weight gradients.
  int chunk = 0;
  bool last_chunk = true;

  int64_t tokens() const { return batch.tokens.count; }

  // `Pass::grad` and `Pass::GradReady`, with all chunks as one use. A frozen parameter is ignored.
  fsdp::Gradient GradientOf(int param) const {
    const fsdp::Gradient gradient = pass->grad(param);
    return {gradient.view, gradient.accumulate || chunk > 0};
  }
  absl::Status Report(int param) const {
    return last_chunk && !pass->grad(param).view.empty() ? pass->GradReady(param)
                                                         : absl::OkStatus();
  }
};

// Whether the options ask for cuDNN where it can serve.
bool WantsCudnn(const LlamaOptions& options, DType activations, DeviceKind kind);
AttentionShape AttentionShapeOf(const LlamaConfig& config, int64_t sequences, int64_t length);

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

  const LlamaConfig config;
  const LlamaOptions options;
  const DType dtype;
  const int64_t max_tokens;
  const int64_t head_tokens;  // In a chunk.
  const bool fuses_casts;     // Whether kernels take an `Output::cast`.
  const bool wants_cudnn;
  const bool trains_fp8;  // Whether any FP8 weight has a gradient, which needs transposed inputs.
  std::unique_ptr<FusedAttention> fused_attention;  // Null if the tiles serve.
  const Kernels* kernels = nullptr;
  BufferArena arena;
  int64_t scratch_bytes = 0;  // The most that any kernel takes from the stream.
  View rope_table;
  View residual_gradient;
  // An input of FP8 layers on its way to the cast, or the gradient of any linear layer's input.
  View temporary;
  // Of any FP8 layer's input or output gradient. A kernel that casts the gradients of several
  // layers at once also needs the later ones.
  std::array<fp8::Tensor, kQkvLayers.size()> temporary_casts;
  View qkv_gradients;
  View ones;              // One for each token, as the input of biases.
  View adapter_gradient;  // Of what lies between an adapter's two matrices.
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_WORKSPACE_H_
