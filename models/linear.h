// Linear layers without a bias, in FP8 or not as their weights were declared.

#ifndef SHARD8_MODELS_LINEAR_H_
#define SHARD8_MODELS_LINEAR_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "fp8/tensor.h"
#include "fsdp/pass.h"

namespace shard8::models {

// The input of one or more layers. A backward pass reads `values` for a wide weight, and the
// transpose and state of `cast` for an FP8 one. All else may be memory that other inputs share.
struct LinearInput {
  int64_t width = 0;
  View values;
  fp8::Tensor cast;

  View Rows(int64_t tokens) const { return values.First(tokens * width); }
};

struct LinearOutput {
  int weight = 0;  // The parameter's index in the unit.
  View y;          // For a backward pass, its gradient.
  View addend;     // Forward only.
};

// Applies each weight to the first `tokens` rows of `x`. Set `record` in training if no backward
// pass will follow to record the input's amax.
absl::Status LinearForward(Stream& stream, const fsdp::Pass& pass, const LinearInput& x,
                           int64_t tokens, absl::Span<const LinearOutput> outputs,
                           bool record = false);

// Writes the sum of the input gradients to `dx`, and reports each weight's gradient to the pass.
// `dy_cast` is room for the cast of the largest output gradient.
absl::Status LinearBackward(Stream& stream, fsdp::Pass& pass, const LinearInput& x, int64_t tokens,
                            absl::Span<const LinearOutput> outputs, const fp8::Tensor& dy_cast,
                            View dx);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LINEAR_H_
