#ifndef SHARD8_MODELS_LAYERS_H_
#define SHARD8_MODELS_LAYERS_H_

#include <memory>

#include "absl/status/status.h"
#include "fsdp/spec.h"
#include "models/workspace.h"

namespace shard8::models {

// The computation of one unit, and the activations that it keeps for one microbatch. `x`, `y` and
// `gradient` have a row of the residual stream for each token.
class Layer {
 public:
  virtual ~Layer() = default;

  // The head returns the last token's logits if the batch has no targets. A block that is only
  // recomputing its activations gets an empty `y`.
  virtual absl::StatusOr<View> Forward(const Call& call, View x, View y) const = 0;
  // Replaces the gradient of `y` by that of `x`.
  virtual absl::Status Backward(const Call& call, View x, View gradient) const = 0;
  // What that left out if it was paused. The pass has been resumed.
  virtual absl::Status WeightGradients(const Call& /*call*/) const { return absl::OkStatus(); }
};

std::unique_ptr<Layer> NewEmbedding(Workspace& space);
// A block that `pauses` also keeps the gradients that its weight gradients need.
std::unique_ptr<Layer> NewBlock(Workspace& space, const fsdp::UnitSpec& unit, bool has_rope,
                                bool pauses);
// `table` is the embedding's unit if that holds the head's weight, and else null. The head keeps
// nothing between its calls, and its backward cannot be paused.
std::unique_ptr<Layer> NewHead(Workspace& space, const fsdp::UnitSpec& unit,
                               const fsdp::UnitSpec* table);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LAYERS_H_
