#ifndef SHARD8_MODELS_LLAMA_LAYERS_H_
#define SHARD8_MODELS_LLAMA_LAYERS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/pass.h"
#include "models/arena.h"
#include "models/kernels.h"
#include "models/linear.h"
#include "models/llama_config.h"

namespace shard8::models {

enum BlockParam : uint8_t {
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kOutput,
  kMlpNorm,
  kGate,
  kUp,
  kDown,
  kBlockParams,
};
enum HeadParam : uint8_t { kFinalNorm, kHead };

inline DType ActivationTypeOf(absl::Span<const fsdp::UnitSpec> units) {
  return units.front().params.front().dtype;
}

// What a block's backward pass needs from its forward pass, beside its input.
struct BlockActivations {
  LinearInput attention_in, attention_out, mlp_in, mlp_hidden;
  Qkv qkv;
  View middle, gate, up;
  // Only for a backward pass that pauses. It keeps its other gradients in place of activations.
  View output_gradient, middle_gradient, attention_norm_gradient, mlp_norm_gradient;
};

struct HeadActivations {
  LinearInput in;
  View logits;         // Then their gradient.
  View norm_gradient;  // Only for a backward pass that pauses.
};

// The forward and backward computation of each kind of unit, and the temporaries that they share.
// Views may be longer than the batch needs.
class LlamaLayers {
 public:
  // One unit's turn with one batch.
  struct Call {
    Stream& stream;
    fsdp::Pass& pass;
    int64_t sequences = 0;
    int64_t length = 0;
    bool trains_without_backward = false;
    bool paused = false;

    int64_t tokens() const { return sequences * length; }
  };

  // Allocates from `arena`, whose status the caller checks.
  LlamaLayers(const Kernels* kernels, const LlamaConfig& config,
              absl::Span<const fsdp::UnitSpec> units, int64_t max_sequences, int64_t max_length,
              Arena& arena);
  absl::Status UploadRopeTable(Stream& stream) const;

  View NewResidual() { return New(config_.hidden_size); }
  // One for each block. If `shared`, as for recomputation, blocks that are alike get the same.
  std::vector<BlockActivations> NewActivations(absl::Span<const fsdp::UnitSpec> blocks, bool shared,
                                               bool pauses = false);
  HeadActivations NewHeadActivations(bool pauses = false);

  absl::Status Embed(const Call& call, View tokens, View y) const;
  absl::Status EmbedBackward(const Call& call, View tokens, View dy) const;

  absl::Status Block(const Call& call, View x, const BlockActivations& saved, View y) const;
  // Replaces the gradient of the block's output by that of its input.
  absl::Status BlockBackward(const Call& call, View x, const BlockActivations& saved,
                             View gradient) const;
  // What that left out if it was paused. The pass has been resumed.
  absl::Status BlockWeightGradients(const Call& call, const BlockActivations& saved) const;

  // Returns the logits. The backward expects their gradient in their place.
  // `tied` is the embedding's pass if that holds the head's weight, and else null.
  absl::StatusOr<View> Head(const Call& call, const fsdp::Pass* tied, View x,
                            const HeadActivations& saved) const;
  absl::Status HeadBackward(const Call& call, fsdp::Pass* tied, View x,
                            const HeadActivations& saved, View dx) const;
  absl::Status HeadWeightGradients(const Call& call, fsdp::Pass* tied,
                                   const HeadActivations& saved) const;

 private:
  View New(int64_t width) { return arena_.New(dtype_, max_tokens_ * width); }

  BlockActivations NewBlockActivations(const fsdp::UnitSpec& block, bool pauses);
  AttentionShape ShapeOf(const Call& call) const;
  absl::Status Norm(const Call& call, int param, View x, const LinearInput& y) const;
  absl::Status NormBackward(const Call& call, int param, View x, View dx, bool add,
                            View kept) const;
  absl::Status WeightGradients(const Call& call, const LinearInput& x,
                               absl::Span<const LinearOutput> outputs) const;
  absl::Status Backward(const Call& call, const LinearInput& x,
                        absl::Span<const LinearOutput> outputs) const;

  const Kernels* kernels_;
  const LlamaConfig config_;
  const DType dtype_;
  const int64_t max_length_;
  const int64_t max_tokens_;
  Arena& arena_;

  View rope_table_;
  // An input of FP8 products on its way to the cast, or the gradient of any product's input.
  View passing_;
  fp8::Tensor passing_cast_;
  Qkv qkv_gradients_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_LAYERS_H_
