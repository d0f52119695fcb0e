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

// Gives `memory` a transpose and a state of its own.
fp8::Tensor WithOwnTranspose(fp8::Tensor memory, int64_t bytes, int64_t scale_bytes,
                             Workspace& space) {
  memory.transposed = space.New(DType::kE4M3, bytes);
  memory.transposed_block_scales = space.New(DType::kU8, scale_bytes);
  memory.state = space.New(DType::kU8, sizeof(fp8::TensorState)).as<fp8::TensorState>();
  return memory;
}

fp8::Tensor Shaped(fp8::Tensor memory, const fsdp::Fp8Weight& weight, Role role, int64_t tokens) {
  memory.rows = tokens;
  memory.cols = role == Role::kInput ? weight.tensor.cols : weight.tensor.rows;
  memory.bytes.dtype = memory.transposed.dtype = weight.recipe().format(role);
  memory.scale_mode = weight.recipe().scale_mode(role);
  memory.block_scales = memory.block_scales.Reinterpret(memory.layout().dtype());
  memory.transposed_block_scales =
      memory.transposed_block_scales.Reinterpret(memory.layout().dtype());
  return memory;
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
                         const fp8::Tensor& memory, const BackwardViews& views) {
  fp8::Scaler& scaler = *weight.scaler;
  const fp8::Slot slot = {weight.product, Role::kGradOutput};
  fp8::Tensor dy = Shaped(memory, weight, slot.role, x.rows);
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

fp8::Tensor NewTemporaryCast(Workspace& space, absl::Span<const fsdp::UnitSpec> units) {
  int64_t bytes = 0;
  int64_t scale_bytes = 0;
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      if (!param.quantized()) continue;
      for (const Role role : {Role::kInput, Role::kGradOutput}) {
        const fp8::Tensor shape = ShapeOf(param, role, space.max_tokens);
        bytes = std::max(bytes, shape.padded_rows() * shape.cols);
        scale_bytes = std::max(
            {scale_bytes, ScaleBytes(shape.layout()), ScaleBytes(shape.transposed_layout())});
      }
    }
  }
  if (bytes == 0) return {};
  return WithOwnTranspose(
      {.bytes = space.New(DType::kE4M3, bytes), .block_scales = space.New(DType::kU8, scale_bytes)},
      bytes, scale_bytes, space);
}

LinearGroup::LinearGroup(Workspace& space, const fsdp::UnitSpec& unit,
                         absl::Span<const std::string_view> layers)
    : space_(space), input_(space.temporary) {
  const fp8::Recipe* recipe = nullptr;
  fp8::Tensor cast;
  bool keeps_input = false;
  for (const std::string_view name : layers) {
    const int index = FindParam(unit, name);
    const fsdp::ParamSpec& weight = unit.params.at(index);
    width_ = weight.shape[1];
    if (!weight.quantized()) {
      if (!std::exchange(keeps_input, true)) input_ = space.NewRows(width_);
    } else if (recipe == nullptr || !recipe->CastsInputLike(weight.recipe)) {
      recipe = &weight.recipe;
      const fp8::Tensor shape = ShapeOf(weight, Role::kInput, space.max_tokens);
      cast = WithOwnTranspose(space.temporary_cast, shape.padded_rows() * shape.cols,
                              ScaleBytes(shape.transposed_layout()), space);
    }
    layers_.push_back({index, cast});
  }
}

absl::Status LinearGroup::Forward(const Call& call, absl::Span<const View> outputs,
                                  View addend) const {
  Stream& stream = call.stream;
  const fp8::TensorState* latest_cast = nullptr;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const fsdp::Fp8Weight weight = call.pass.fp8_weight(layers_[i].weight);
    if (weight.scaler == nullptr) {
      if (outputs[i].empty()) continue;
      const View values = call.pass.param(layers_[i].weight);
      ABSL_RETURN_IF_ERROR(stream.Matmul({.a = {input_, call.tokens(), width_},
                                          .b = Matrix{values, values.count / width_, width_}.T(),
                                          .out = outputs[i],
                                          .addend = addend}));
      continue;
    }
    const fp8::Slot slot = {weight.product, Role::kInput};
    const fp8::Tensor cast = Shaped(layers_[i].cast, weight, slot.role, call.tokens());
    if (std::exchange(latest_cast, cast.state) != cast.state) {
      ABSL_RETURN_IF_ERROR(weight.scaler->Cast(stream, slot, Input(call), cast));
    }
    // Otherwise the backward pass records the input's amax.
    ABSL_RETURN_IF_ERROR(call.trains_without_backward ? weight.scaler->Record(stream, slot, cast)
                                                      : absl::OkStatus());
    if (outputs[i].empty()) continue;
    ABSL_RETURN_IF_ERROR(
        fp8::LinearForward(stream, cast, weight.tensor, outputs[i], addend, weight.recipe()));
  }
  return absl::OkStatus();
}

absl::Status LinearGroup::Propagate(const Call& call, absl::Span<const View> gradients,
                                    View dx) const {
  for (size_t i = 0; i < layers_.size(); ++i) {
    const auto& [index, cast] = layers_[i];
    const BackwardViews views = {gradients[i], dx, i == 0 ? View{} : dx, call.pass.grad(index)};
    if (dx.empty() && views.dw.view.empty()) continue;
    const fsdp::Fp8Weight weight = call.pass.fp8_weight(index);
    ABSL_RETURN_IF_ERROR(weight.scaler == nullptr
                             ? WideBackward(call.stream, {input_, call.tokens(), width_},
                                            call.pass.param(index), views)
                             : Fp8Backward(call.stream,
                                           Shaped(cast, weight, Role::kInput, call.tokens()),
                                           weight, space_.temporary_cast, views));
    ABSL_RETURN_IF_ERROR(views.dw.view.empty() ? absl::OkStatus() : call.pass.GradReady(index));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
