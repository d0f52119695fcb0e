#include "fp8/linear.h"

#include <string_view>

#include "absl/strings/str_format.h"

namespace shard8::fp8 {
namespace {

struct Operand {
  Matrix matrix;
  Scales scales;

  // One with no tokens needs no memory. One with no size at all is a `Tensor` that was never set.
  bool IsReadable() const {
    const bool has_no_tokens = (matrix.rows == 0) != (matrix.cols == 0);
    return has_no_tokens || (scales.data != nullptr && !matrix.view.empty());
  }
};

Operand AsStored(const Tensor& tensor) {
  return {{tensor.bytes, tensor.rows, tensor.cols}, tensor.scales()};
}

Operand AsTransposed(const Tensor& tensor) {
  return {{tensor.transposed, tensor.cols, tensor.padded_rows()}, tensor.transposed_scales()};
}

// FP8 hardware sums along the rows of both operands, which is why tensors carry a transpose.
absl::Status RowsByRows(Stream& stream, const Operand& a, const Operand& b, View out, View addend,
                        bool emulate, bool fast_accumulation = false) {
  if (!a.IsReadable() || !b.IsReadable()) {
    return absl::InvalidArgumentError(
        "an operand of an FP8 product lacks its scales, or the bytes or transpose that it reads");
  }
  return stream.Matmul({.a = a.matrix,
                        .b = b.matrix.T(),
                        .out = out,
                        .addend = addend,
                        .a_scale = a.scales,
                        .b_scale = b.scales,
                        .fast_accumulation = fast_accumulation,
                        .emulate = emulate});
}

absl::Status RunsInBf16(std::string_view product) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the recipe has the %s in bf16; compute it with Stream::Matmul", product));
}

}  // namespace

absl::Status LinearForward(Stream& stream, const Tensor& x, const Tensor& weight, View y,
                           View addend, const Recipe& recipe) {
  if (recipe.bf16.forward) return RunsInBf16("forward product");
  return RowsByRows(stream, AsStored(x), AsStored(weight), y, addend, recipe.emulate,
                    recipe.fast_accumulation);
}

absl::Status LinearInputGradient(Stream& stream, const Tensor& dy, const Tensor& weight, View dx,
                                 View addend, const Recipe& recipe) {
  if (recipe.bf16.input_gradient) return RunsInBf16("input gradient");
  return RowsByRows(stream, AsStored(dy), AsTransposed(weight), dx, addend, recipe.emulate);
}

absl::Status LinearWeightGradient(Stream& stream, const Tensor& dy, const Tensor& x, View dw,
                                  View addend, const Recipe& recipe) {
  if (recipe.bf16.weight_gradient) return RunsInBf16("weight gradient");
  if (dy.rows != x.rows) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the gradient has %d tokens, but the input %d", dy.rows, x.rows));
  }
  return RowsByRows(stream, AsTransposed(dy), AsTransposed(x), dw, addend, recipe.emulate);
}

}  // namespace shard8::fp8
