// Linear layers without a bias, in FP8 or not as their weights were declared.

#ifndef SHARD8_MODELS_LINEAR_H_
#define SHARD8_MODELS_LINEAR_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "fp8/tensor.h"
#include "fsdp/pass.h"
#include "fsdp/spec.h"
#include "models/arena.h"

namespace shard8::models {

// The input of one or more layers. A backward pass reads `values` for a wide weight, and the
// transpose and state of its cast for an FP8 one. All else may be memory that other inputs share.
struct LinearInput {
  int64_t width = 0;
  View values;
  std::vector<fp8::Tensor> casts;  // One for each layer. Neighbours may have the same.

  View Rows(int64_t tokens) const { return values.First(tokens * width); }
};

// Room for a cast of any input or output gradient of the units' FP8 layers, which take turns with
// it.
fp8::Tensor NewPassingCast(absl::Span<const fsdp::UnitSpec> units, int64_t tokens, Arena& arena);

// The input of the layers with these weights. It keeps what their backward passes read, and uses
// `passing` and `passing_cast` for the rest.
LinearInput NewLinearInput(const fsdp::UnitSpec& unit, absl::Span<const int> weights,
                           int64_t tokens, View passing, const fp8::Tensor& passing_cast,
                           Arena& arena);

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

// Writes the sum of the input gradients to `dx`, and reports each weight's gradient to the pass. A
// paused pass leaves the latter out. For those, call this again after resuming it, with an empty
// `dx`. `dy_cast` is from `NewPassingCast`.
absl::Status LinearBackward(Stream& stream, fsdp::Pass& pass, const LinearInput& x, int64_t tokens,
                            absl::Span<const LinearOutput> outputs, const fp8::Tensor& dy_cast,
                            View dx);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LINEAR_H_
