#include "fp8/linear.h"

#include "absl/strings/str_format.h"

namespace shard8::fp8 {
namespace {

struct Operand {
  Matrix matrix;
  const TensorState* state = nullptr;
};

Operand AsStored(const Tensor& tensor) {
  return {{tensor.bytes, tensor.rows, tensor.cols}, tensor.state};
}

Operand AsTransposed(const Tensor& tensor) {
  return {{tensor.transposed, tensor.cols, tensor.padded_rows()}, tensor.state};
}

// FP8 hardware sums along the rows of both operands, which is why tensors carry a transpose.
absl::Status RowsByRows(Stream& stream, const Operand& a, const Operand& b, View out, View addend) {
  if (a.state == nullptr || b.state == nullptr || a.matrix.view.empty() || b.matrix.view.empty()) {
    return absl::InvalidArgumentError(
        "an operand of an FP8 product lacks its state, or the bytes or transpose that it reads");
  }
  return stream.Matmul({.a = a.matrix,
                        .b = b.matrix.T(),
                        .out = out,
                        .addend = addend,
                        .a_scale = &a.state->inverse_scale,
                        .b_scale = &b.state->inverse_scale});
}

}  // namespace

absl::Status LinearForward(Stream& stream, const Tensor& x, const Tensor& weight, View y,
                           View addend) {
  return RowsByRows(stream, AsStored(x), AsStored(weight), y, addend);
}

absl::Status LinearInputGradient(Stream& stream, const Tensor& dy, const Tensor& weight, View dx,
                                 View addend) {
  return RowsByRows(stream, AsStored(dy), AsTransposed(weight), dx, addend);
}

absl::Status LinearWeightGradient(Stream& stream, const Tensor& dy, const Tensor& x, View dw,
                                  View addend) {
  if (dy.rows != x.rows) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the gradient has %d tokens, but the input %d", dy.rows, x.rows));
  }
  return RowsByRows(stream, AsTransposed(dy), AsTransposed(x), dw, addend);
}

}  // namespace shard8::fp8
