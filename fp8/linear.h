// The three products of a linear layer y = x W^T, with x [tokens, in] and W [out, in], in FP8 or
// FP4.
//
// Results are FP32, BF16 or FP16. An `addend` has the result's type and shape, and may be the
// result itself, which accumulates. Of the `recipe`, only `fast_accumulation` and `emulate` matter,
// and a product that it wants in `bf16` is refused.
// With no tokens, `y` and `dx` may be empty, and `dw` becomes the addend, or zeros.
// They queue work on the stream, and are as thread-safe as it is.

#ifndef SHARD8_FP8_LINEAR_H_
#define SHARD8_FP8_LINEAR_H_

#include <cstdint>

#include "absl/status/status.h"
#include "device/stream.h"
#include "fp8/recipe.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

// Whether FP8 can take a weight of this shape. Any number of tokens works.
constexpr bool SupportsWeight(int64_t out, int64_t in) {
  return out % kFp8Multiple == 0 && in % kFp8Multiple == 0;
}

// y [tokens, out] = x W^T + addend.
absl::Status LinearForward(Stream& stream, const Tensor& x, const Tensor& weight, View y,
                           View addend = {}, const Recipe& recipe = {});

// dx [tokens, in] = dy W + addend. Reads the weight's transpose.
absl::Status LinearInputGradient(Stream& stream, const Tensor& dy, const Tensor& weight, View dx,
                                 View addend = {}, const Recipe& recipe = {});

// dw [out, in] = dy^T x + addend. Reads only the transposes of `dy` and `x`.
absl::Status LinearWeightGradient(Stream& stream, const Tensor& dy, const Tensor& x, View dw,
                                  View addend = {}, const Recipe& recipe = {});

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_LINEAR_H_
