#ifndef SHARD8_MODELS_ADDED_TERMS_H_
#define SHARD8_MODELS_ADDED_TERMS_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "fsdp/spec.h"
#include "models/workspace.h"

namespace shard8::models {

// What a linear layer adds to the product with its weight: a bias, a LoRA adapter, both or neither.
// These run in the activations' type, also in an FP8 layer. `x` is the layer's input, which only an
// adapter reads, and `y` is its result.
class AddedTerms {
 public:
  static bool Exist(const fsdp::UnitSpec& unit, std::string_view layer);

  AddedTerms(Workspace& space, const fsdp::UnitSpec& unit, std::string_view layer);

  bool empty() const { return bias_ == kNoParam && !has_adapter(); }
  bool has_adapter() const { return a_ != kNoParam; }

  // Adds them to `y`. If that is empty, it only keeps what the backward pass needs.
  absl::Status Forward(const Call& call, const Matrix& x, View y) const;
  // Adds to `dx` unless that is empty, and reports the parameters' gradients unless the pass is
  // paused.
  absl::Status Backward(const Call& call, const Matrix& x, const Matrix& dy, View dx) const;

 private:
  Matrix A(const Call& call) const;
  Matrix B(const Call& call) const;
  // Writes `left` x `right`, times LoRA's scale, to `out`.
  absl::Status ScaledProduct(const Call& call, const Matrix& left, const Matrix& right,
                             View out) const;

  const Workspace& space_;
  const int bias_, a_, b_;  // Indices into the unit's parameters.
  const int64_t rank_;
  const View between_;  // The result of A, times the scale.
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_ADDED_TERMS_H_
