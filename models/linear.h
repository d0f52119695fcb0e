#ifndef SHARD8_MODELS_LINEAR_H_
#define SHARD8_MODELS_LINEAR_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "fp8/tensor.h"
#include "fsdp/spec.h"
#include "models/workspace.h"

namespace shard8::models {

// Memory for a cast of any input or output gradient of the units' FP8 layers.
fp8::Tensor NewTemporaryCast(Workspace& space, absl::Span<const fsdp::UnitSpec> units);

// Linear layers that read one input, each in FP8 or not as its weight was declared. This is the one
// place that computes a linear layer, so a bias or an adapter is one more index in `Linear`.
class LinearGroup {
 public:
  // `layers` are names in the unit, as `FindParam` takes them.
  LinearGroup(Workspace& space, const fsdp::UnitSpec& unit,
              absl::Span<const std::string_view> layers);

  // Where the caller puts the input before `Forward`.
  View Input(const Call& call) const { return input_.First(call.tokens() * width_); }

  // Writes each layer's result, plus any `addend`, to its place in `outputs`. For an empty one, it
  // only keeps what the backward pass needs.
  absl::Status Forward(const Call& call, absl::Span<const View> outputs, View addend = {}) const;
  // From the gradients of those outputs, writes the input's to the workspace's `temporary`, and
  // reports each weight's to the pass. After a paused pass, `WeightGradients` does the latter.
  absl::Status Backward(const Call& call, absl::Span<const View> gradients) const {
    return Propagate(call, gradients, space_.temporary);
  }
  absl::Status WeightGradients(const Call& call, absl::Span<const View> gradients) const {
    return Propagate(call, gradients, {});
  }

 private:
  struct Linear {
    int weight = 0;  // An index into the unit's parameters.
    // An FP8 layer keeps the transpose and the state of its input's cast. Neighbours may share one.
    fp8::Tensor cast;
  };

  absl::Status Propagate(const Call& call, absl::Span<const View> gradients, View dx) const;

  const Workspace& space_;
  int64_t width_ = 0;
  View input_;  // Kept only if a layer is not in FP8, and else the workspace's `temporary`.
  std::vector<Linear> layers_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LINEAR_H_
