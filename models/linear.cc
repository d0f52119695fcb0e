#include "models/linear.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "fp8/linear.h"

namespace shard8::models {
namespace {

fp8::Tensor Shaped(fp8::Tensor room, DType format, int64_t rows, int64_t cols) {
  room.rows = rows;
  room.cols = cols;
  room.bytes.dtype = room.transposed.dtype = format;
  return room;
}

struct BackwardViews {
  View dy;
  View dx;
  View dx_addend;
  fsdp::Gradient dw;  // Empty for a frozen weight.
};

absl::Status WideBackward(Stream& stream, const Matrix& x, View weight,
                          const BackwardViews& views) {
  const int64_t out = weight.count / x.cols;
  const Matrix dy = {views.dy, x.rows, out};
  ABSL_RETURN_IF_ERROR(stream.Matmul(
      {.a = dy, .b = {weight, out, x.cols}, .out = views.dx, .addend = views.dx_addend}));
  if (views.dw.view.empty()) return absl::OkStatus();
  return stream.Matmul({.a = dy.T(), .b = x, .out = views.dw.view, .addend = views.dw.addend()});
}

absl::Status Fp8Backward(Stream& stream, const fp8::Tensor& x, const fsdp::Fp8Weight& weight,
                         const fp8::Tensor& room, const BackwardViews& views) {
  fp8::Scaler& scaler = *weight.scaler;
  const fp8::Slot slot = {weight.product, fp8::Role::kGradient};
  fp8::Tensor dy = Shaped(room, scaler.format(slot.role), x.rows, weight.tensor.rows);
  if (views.dw.view.empty()) dy.transposed = {};
  ABSL_RETURN_IF_ERROR(scaler.Cast(stream, slot, views.dy.First(dy.rows * dy.cols), dy));
  ABSL_RETURN_IF_ERROR(scaler.Record(stream, slot, dy));
  ABSL_RETURN_IF_ERROR(scaler.Record(stream, {weight.product, fp8::Role::kInput}, x));
  ABSL_RETURN_IF_ERROR(
      fp8::LinearInputGradient(stream, dy, weight.tensor, views.dx, views.dx_addend));
  if (views.dw.view.empty()) return absl::OkStatus();
  return fp8::LinearWeightGradient(stream, dy, x, views.dw.view, views.dw.addend());
}

}  // namespace

absl::Status LinearForward(Stream& stream, const fsdp::Pass& pass, const LinearInput& x,
                           int64_t tokens, absl::Span<const LinearOutput> outputs, bool record) {
  const fp8::Tensor cast = Shaped(x.cast, DType::kE4M3, tokens, x.width);
  bool is_cast = false;
  for (const auto& [index, y, addend] : outputs) {
    const fsdp::Fp8Weight weight = pass.fp8_weight(index);
    if (weight.scaler == nullptr) {
      const Matrix wide = {pass.param(index), pass.param(index).count / x.width, x.width};
      ABSL_RETURN_IF_ERROR(stream.Matmul(
          {.a = {x.values, tokens, x.width}, .b = wide.T(), .out = y, .addend = addend}));
      continue;
    }
    // Products that share an input record the same amaxes, so one cast serves them all.
    if (!std::exchange(is_cast, true)) {
      ABSL_RETURN_IF_ERROR(
          weight.scaler->Cast(stream, {weight.product, fp8::Role::kInput}, x.Rows(tokens), cast));
    }
    if (record) {
      ABSL_RETURN_IF_ERROR(
          weight.scaler->Record(stream, {weight.product, fp8::Role::kInput}, cast));
    }
    ABSL_RETURN_IF_ERROR(fp8::LinearForward(stream, cast, weight.tensor, y, addend));
  }
  return absl::OkStatus();
}

absl::Status LinearBackward(Stream& stream, fsdp::Pass& pass, const LinearInput& x, int64_t tokens,
                            absl::Span<const LinearOutput> outputs, const fp8::Tensor& dy_cast,
                            View dx) {
  View dx_addend;
  for (const LinearOutput& output : outputs) {
    const BackwardViews views = {output.y, dx, std::exchange(dx_addend, dx),
                                 pass.grad(output.weight)};
    const fsdp::Fp8Weight weight = pass.fp8_weight(output.weight);
    ABSL_RETURN_IF_ERROR(
        weight.scaler == nullptr
            ? WideBackward(stream, {x.values, tokens, x.width}, pass.param(output.weight), views)
            : Fp8Backward(stream, Shaped(x.cast, DType::kE4M3, tokens, x.width), weight, dy_cast,
                          views));
    if (views.dw.view.empty()) continue;
    ABSL_RETURN_IF_ERROR(pass.GradReady(output.weight));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
