#ifndef SHARD8_MODELS_LINEAR_H_
#define SHARD8_MODELS_LINEAR_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fp8/tensor.h"
#include "fsdp/spec.h"
#include "models/added_terms.h"
#include "models/shared_rows.h"
#include "models/workspace.h"

namespace shard8::models {

// Memory for `Workspace::temporary_casts`.
decltype(Workspace::temporary_casts) NewTemporaryCasts(Workspace& space,
                                                       absl::Span<const fsdp::UnitSpec> units);

// Whether one product can compute these layers: their weights follow each other with no gap, and
// none is FP8 or has added terms. Each FP8 weight and gradient has its own scale, and a product
// takes only one.
bool CanJoin(const fsdp::UnitSpec& unit, absl::Span<const std::string_view> layers);

// Linear layers that read one input, with each product quantised or not as its recipe says. This is
// the one place that computes a linear layer.
class LinearGroup {
 public:
  using Outputs = absl::InlinedVector<Output, 3>;

  // `layers` are names in the unit, as `FindParam` takes them. With `keeps_input`, `Input` stays
  // valid until the backward pass even if all layers are FP8.
  LinearGroup(Workspace& space, const fsdp::UnitSpec& unit,
              absl::Span<const std::string_view> layers, int64_t max_tokens,
              bool keeps_input = false);

  // How the layers' results, and their gradients, share a buffer.
  const SharedRows& rows() const { return rows_; }
  bool has_added_terms() const {
    return !std::ranges::all_of(layers_, &AddedTerms::empty, &Linear::terms);
  }
  View Input(const Call& call) const { return input_.First(call.tokens() * width_); }

  // Has `produce` write the input, which it also casts where the scale is known beforehand. Then
  // writes the layers' results, plus any `addend`, to `outputs`. If that is empty, it only keeps
  // what the backward pass needs.
  absl::Status Forward(const Call& call, absl::FunctionRef<absl::Status(const Output&)> produce,
                       View outputs, View addend = {}) const;
  // The same for an input that is already in `Input`.
  absl::Status Forward(const Call& call, View outputs, View addend = {}) const {
    return Multiply(call, /*done=*/nullptr, outputs, addend);
  }

  // The gradients of the layers' results, as they lie in `buffer`.
  Outputs GradientsIn(const Call& call, View buffer) const;
  // Where a kernel is to write them. It casts those that it can, which then bypass `buffer` unless
  // the pass is paused or the layer has added terms.
  absl::StatusOr<Outputs> PrepareGradients(const Call& call, View buffer) const;

  // From either of those, writes the input's gradient to the workspace's `temporary`, and reports
  // each weight's to the pass. After a paused pass, `WeightGradients` does the latter.
  absl::Status Backward(const Call& call, const Outputs& gradients) const {
    return Propagate(call, gradients, space_.temporary);
  }
  absl::Status WeightGradients(const Call& call, View buffer) const {
    return Propagate(call, GradientsIn(call, buffer), {});
  }

 private:
  struct Linear {
    int weight = 0;  // An index into the unit's parameters.
    bool trains = true;
    // An FP8 layer keeps the transpose and the state of its input's cast. Neighbours may share one.
    fp8::Tensor cast;
    AddedTerms terms;
  };
  struct SlotCast;

  SlotCast InputCast(const Call& call, const Linear& layer) const;
  SlotCast GradientCast(const Call& call, size_t index, bool resumed) const;
  // `done` is the state of a cast of the input that has been made, or null.
  absl::Status Multiply(const Call& call, const fp8::TensorState* done, View outputs,
                        View addend) const;
  absl::Status Propagate(const Call& call, const Outputs& gradients, View dx) const;
  // The weights of one wide product, from that of this layer on.
  absl::StatusOr<Matrix> WideWeights(const Call& call, size_t index) const;
  size_t products() const { return rows_.joined() ? 1 : layers_.size(); }

  const Workspace& space_;
  const SharedRows rows_;
  int64_t width_ = 0;
  bool keeps_input_;  // For the caller, or for an adapter.
  View input_;        // The workspace's `temporary` unless it is kept.
  std::vector<Linear> layers_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LINEAR_H_
