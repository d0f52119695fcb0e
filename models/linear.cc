#include "models/linear.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "fp8/linear.h"

namespace shard8::models {
namespace {

using fp8::Role;

// The shape of a layer's input or output gradient.
fp8::Tensor ShapeOf(const fsdp::ParamSpec& weight, Role role, int64_t tokens) {
  return {.rows = tokens,
          .cols = weight.shape[role == Role::kInput ? 1 : 0],
          .scale_mode = weight.recipe.scale_mode(role)};
}

int64_t ScaleBytes(const ScaleLayout& layout) {
  return layout.mode == ScaleMode::kTensor ? 0 : layout.count() * SizeOf(layout.dtype());
}

// Gives `room` a transpose and a state of its own.
fp8::Tensor WithOwnTranspose(fp8::Tensor room, int64_t bytes, int64_t scale_bytes, Arena& arena) {
  room.transposed = arena.New(DType::kE4M3, bytes);
  room.transposed_block_scales = arena.New(DType::kU8, scale_bytes);
  room.state = arena.New(DType::kU8, sizeof(fp8::TensorState)).as<fp8::TensorState>();
  return room;
}

fp8::Tensor Shaped(fp8::Tensor room, const fsdp::Fp8Weight& weight, Role role, int64_t tokens) {
  room.rows = tokens;
  room.cols = role == Role::kInput ? weight.tensor.cols : weight.tensor.rows;
  room.bytes.dtype = room.transposed.dtype = weight.recipe().format(role);
  room.scale_mode = weight.recipe().scale_mode(role);
  room.block_scales = room.block_scales.Reinterpret(room.layout().dtype());
  room.transposed_block_scales = room.transposed_block_scales.Reinterpret(room.layout().dtype());
  return room;
}

struct BackwardViews {
  View dy;
  View dx;  // Empty if it has been computed.
  View dx_addend;
  fsdp::Gradient dw;  // Empty for a frozen weight.
};

absl::Status WideBackward(Stream& stream, const Matrix& x, View weight,
                          const BackwardViews& views) {
  const int64_t out = weight.count / x.cols;
  const Matrix dy = {views.dy, x.rows, out};
  if (!views.dx.empty()) {
    ABSL_RETURN_IF_ERROR(stream.Matmul(
        {.a = dy, .b = {weight, out, x.cols}, .out = views.dx, .addend = views.dx_addend}));
  }
  if (views.dw.view.empty()) return absl::OkStatus();
  return stream.Matmul({.a = dy.T(), .b = x, .out = views.dw.view, .addend = views.dw.addend()});
}

absl::Status Fp8Backward(Stream& stream, const fp8::Tensor& x, const fsdp::Fp8Weight& weight,
                         const fp8::Tensor& room, const BackwardViews& views) {
  fp8::Scaler& scaler = *weight.scaler;
  const fp8::Slot slot = {weight.product, Role::kGradOutput};
  fp8::Tensor dy = Shaped(room, weight, slot.role, x.rows);
  if (views.dw.view.empty()) dy.transposed = {};
  ABSL_RETURN_IF_ERROR(
      scaler.Cast(stream, slot, views.dy.First(dy.rows * dy.cols), dy, weight.microbatch));
  if (!views.dx.empty()) {
    ABSL_RETURN_IF_ERROR(scaler.Record(stream, slot, dy));
    ABSL_RETURN_IF_ERROR(scaler.Record(stream, {weight.product, Role::kInput}, x));
    ABSL_RETURN_IF_ERROR(fp8::LinearInputGradient(stream, dy, weight.tensor, views.dx,
                                                  views.dx_addend, weight.recipe()));
  }
  if (views.dw.view.empty()) return absl::OkStatus();
  return fp8::LinearWeightGradient(stream, dy, x, views.dw.view, views.dw.addend(),
                                   weight.recipe());
}

}  // namespace

fp8::Tensor NewPassingCast(absl::Span<const fsdp::UnitSpec> units, int64_t tokens, Arena& arena) {
  int64_t bytes = 0;
  int64_t scale_bytes = 0;
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      if (!IsFp8(param.dtype)) continue;
      for (const Role role : {Role::kInput, Role::kGradOutput}) {
        const fp8::Tensor shape = ShapeOf(param, role, tokens);
        bytes = std::max(bytes, shape.padded_rows() * shape.cols);
        scale_bytes = std::max(
            {scale_bytes, ScaleBytes(shape.layout()), ScaleBytes(shape.transposed_layout())});
      }
    }
  }
  if (bytes == 0) return {};
  return WithOwnTranspose(
      {.bytes = arena.New(DType::kE4M3, bytes), .block_scales = arena.New(DType::kU8, scale_bytes)},
      bytes, scale_bytes, arena);
}

LinearInput NewLinearInput(const fsdp::UnitSpec& unit, absl::Span<const int> weights,
                           int64_t tokens, View passing, const fp8::Tensor& passing_cast,
                           Arena& arena) {
  LinearInput input = {.width = unit.params[weights.front()].shape[1], .values = passing};
  const fp8::Recipe* recipe = nullptr;
  fp8::Tensor cast;
  bool keeps_values = false;
  for (const int index : weights) {
    const fsdp::ParamSpec& weight = unit.params[index];
    if (!IsFp8(weight.dtype)) {
      if (!std::exchange(keeps_values, true)) {
        input.values = arena.New(weight.dtype, tokens * input.width);
      }
    } else if (recipe == nullptr || !recipe->CastsInputLike(weight.recipe)) {
      recipe = &weight.recipe;
      const fp8::Tensor shape = ShapeOf(weight, Role::kInput, tokens);
      cast = WithOwnTranspose(passing_cast, shape.padded_rows() * shape.cols,
                              ScaleBytes(shape.transposed_layout()), arena);
    }
    input.casts.push_back(cast);
  }
  return input;
}

absl::Status LinearForward(Stream& stream, const fsdp::Pass& pass, const LinearInput& x,
                           int64_t tokens, absl::Span<const LinearOutput> outputs, bool record) {
  const fp8::TensorState* latest_cast = nullptr;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& [index, y, addend] = outputs[i];
    const fsdp::Fp8Weight weight = pass.fp8_weight(index);
    if (weight.scaler == nullptr) {
      const Matrix wide = {pass.param(index), pass.param(index).count / x.width, x.width};
      ABSL_RETURN_IF_ERROR(stream.Matmul(
          {.a = {x.values, tokens, x.width}, .b = wide.T(), .out = y, .addend = addend}));
      continue;
    }
    const fp8::Slot slot = {weight.product, Role::kInput};
    const fp8::Tensor cast = Shaped(x.casts[i], weight, slot.role, tokens);
    if (std::exchange(latest_cast, cast.state) != cast.state) {
      ABSL_RETURN_IF_ERROR(weight.scaler->Cast(stream, slot, x.Rows(tokens), cast));
    }
    ABSL_RETURN_IF_ERROR(record ? weight.scaler->Record(stream, slot, cast) : absl::OkStatus());
    ABSL_RETURN_IF_ERROR(
        fp8::LinearForward(stream, cast, weight.tensor, y, addend, weight.recipe()));
  }
  return absl::OkStatus();
}

absl::Status LinearBackward(Stream& stream, fsdp::Pass& pass, const LinearInput& x, int64_t tokens,
                            absl::Span<const LinearOutput> outputs, const fp8::Tensor& dy_cast,
                            View dx) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const LinearOutput& output = outputs[i];
    const BackwardViews views = {output.y, dx, i == 0 ? View{} : dx, pass.grad(output.weight)};
    if (dx.empty() && views.dw.view.empty()) continue;
    const fsdp::Fp8Weight weight = pass.fp8_weight(output.weight);
    ABSL_RETURN_IF_ERROR(
        weight.scaler == nullptr
            ? WideBackward(stream, {x.values, tokens, x.width}, pass.param(output.weight), views)
            : Fp8Backward(stream, Shaped(x.casts[i], weight, Role::kInput, tokens), weight, dy_cast,
                          views));
    if (views.dw.view.empty()) continue;
    ABSL_RETURN_IF_ERROR(pass.GradReady(output.weight));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
