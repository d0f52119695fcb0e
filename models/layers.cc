// A layer is made of parts that find their parameters by name. So a family with more of them, such
// as a norm on queries and keys, adds parts here and parameters in llama_spec.cc.

#include "models/layers.h"

#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "models/linear.h"

namespace shard8::models {
namespace {

// An RMS norm over each run of as many elements as its weight has.
class Norm {
 public:
  Norm(Workspace& space, const fsdp::UnitSpec& unit, std::string_view name, bool pauses)
      : space_(space),
        weight_(FindParam(unit, name)),
        kept_(space.New(DType::kF32, pauses ? unit.params.at(weight_).shape[0] : 0)) {}

  absl::Status Forward(const Call& call, View x, View y) const {
    return space_.kernels->RmsNorm(call.stream, x.First(y.count), call.pass.param(weight_),
                                   epsilon(), y);
  }

  // The weight's gradient comes from the same kernel, so a paused pass keeps it for later.
  absl::Status Backward(const Call& call, View x, View dy, View dx, bool add) const {
    const fsdp::Gradient gradient = call.paused ? fsdp::Gradient{kept_} : call.pass.grad(weight_);
    ABSL_RETURN_IF_ERROR(
        space_.kernels->RmsNormBackward(call.stream, {.x = x.First(dy.count),
                                                      .weight = call.pass.param(weight_),
                                                      .epsilon = epsilon(),
                                                      .dy = dy,
                                                      .dx = dx.First(dy.count),
                                                      .add_to_dx = add,
                                                      .weight_gradient = gradient.view,
                                                      .accumulate = gradient.accumulate}));
    return call.paused || gradient.view.empty() ? absl::OkStatus() : call.pass.GradReady(weight_);
  }

  absl::Status WeightGradient(const Call& call) const {
    const View gradient = call.pass.grad(weight_).view;
    if (gradient.empty()) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(call.stream.Copy(kept_, gradient));
    return call.pass.GradReady(weight_);
  }

 private:
  float epsilon() const { return static_cast<float>(space_.config.rms_norm_eps); }

  const Workspace& space_;
  const int weight_;
  const View kept_;
};

View ResidualRows(const Workspace& space, const Call& call, View rows) {
  return rows.First(call.tokens() * space.config.hidden_size);
}

class Embedding final : public Layer {
 public:
  explicit Embedding(const Workspace& space) : space_(space) {}

  absl::StatusOr<View> Forward(const Call& call, View /*x*/, View y) const override {
    ABSL_RETURN_IF_ERROR(space_.kernels->Embed(call.stream, call.batch.tokens, call.pass.param(0),
                                               ResidualRows(space_, call, y)));
    return View{};
  }

  absl::Status Backward(const Call& call, View /*x*/, View gradient) const override {
    const fsdp::Gradient table = call.pass.grad(0);
    ABSL_RETURN_IF_ERROR(space_.kernels->EmbedBackward(
        call.stream, {.tokens = call.batch.tokens,
                      .dy = ResidualRows(space_, call, gradient),
                      .table_gradient = table.view,
                      .accumulate = table.accumulate,
                      .pad_token = space_.config.pad_token_id.value_or(-1)}));
    return call.pass.GradReady(0);
  }

  absl::Status WeightGradients(const Call& /*call*/) const override { return absl::OkStatus(); }

 private:
  const Workspace& space_;
};

class Block final : public Layer {
 public:
  Block(Workspace& space, const fsdp::UnitSpec& unit, bool pauses)
      : space_(space),
        attention_norm_(space, unit, "input_layernorm", pauses),
        mlp_norm_(space, unit, "post_attention_layernorm", pauses),
        attention_in_(space, unit, {"q_proj", "k_proj", "v_proj"}),
        attention_out_(space, unit, {"o_proj"}),
        mlp_in_(space, unit, {"gate_proj", "up_proj"}),
        mlp_out_(space, unit, {"down_proj"}),
        qkv_{space.NewRows(space.config.query_size()), space.NewRows(space.config.key_size()),
             space.NewRows(space.config.key_size())},
        middle_(space.NewRows(space.config.hidden_size)),
        gate_(space.NewRows(space.config.intermediate_size)),
        up_(space.NewRows(space.config.intermediate_size)),
        output_gradient_(space.NewRows(pauses ? space.config.hidden_size : 0)),
        middle_gradient_(space.NewRows(pauses ? space.config.hidden_size : 0)) {}

  absl::StatusOr<View> Forward(const Call& call, View x, View y) const override {
    const Kernels& kernels = *space_.kernels;
    const auto& [q, k, v] = qkv_;
    ABSL_RETURN_IF_ERROR(attention_norm_.Forward(call, x, attention_in_.Input(call)));
    ABSL_RETURN_IF_ERROR(attention_in_.Forward(call, {q, k, v}));
    ABSL_RETURN_IF_ERROR(
        kernels.Rope(call.stream, ShapeOf(call), space_.rope_table.as<float>(), false, q, k));
    ABSL_RETURN_IF_ERROR(
        kernels.Attention(call.stream, ShapeOf(call), qkv_, attention_out_.Input(call)));
    ABSL_RETURN_IF_ERROR(attention_out_.Forward(call, {middle_}, /*addend=*/x));

    ABSL_RETURN_IF_ERROR(mlp_norm_.Forward(call, middle_, mlp_in_.Input(call)));
    ABSL_RETURN_IF_ERROR(mlp_in_.Forward(call, {gate_, up_}));
    ABSL_RETURN_IF_ERROR(kernels.SwiGlu(call.stream, gate_, up_, mlp_out_.Input(call)));
    ABSL_RETURN_IF_ERROR(mlp_out_.Forward(call, {y}, /*addend=*/middle_));
    return View{};
  }

  absl::Status Backward(const Call& call, View x, View gradient) const override {
    const Kernels& kernels = *space_.kernels;
    const View dy = space_.temporary;  // Where each `LinearGroup` leaves its input's gradient.
    const View norm_dy = ResidualRows(space_, call, dy);
    const auto keep = [&](View from, View to) {
      return call.paused ? call.stream.Copy(from, to) : absl::OkStatus();
    };
    ABSL_RETURN_IF_ERROR(keep(gradient, output_gradient_));
    ABSL_RETURN_IF_ERROR(mlp_out_.Backward(call, {gradient}));
    ABSL_RETURN_IF_ERROR(
        kernels.SwiGluBackward(call.stream, dy.First(mlp_out_.Input(call).count), gate_, up_));
    ABSL_RETURN_IF_ERROR(mlp_in_.Backward(call, {gate_, up_}));
    ABSL_RETURN_IF_ERROR(mlp_norm_.Backward(call, middle_, norm_dy, gradient, /*add=*/true));
    ABSL_RETURN_IF_ERROR(keep(gradient, middle_gradient_));

    const auto& [dq, dk, dv] = space_.qkv_gradients;
    ABSL_RETURN_IF_ERROR(attention_out_.Backward(call, {gradient}));
    ABSL_RETURN_IF_ERROR(
        kernels.AttentionBackward(call.stream, ShapeOf(call), qkv_, dy, space_.qkv_gradients));
    ABSL_RETURN_IF_ERROR(
        kernels.Rope(call.stream, ShapeOf(call), space_.rope_table.as<float>(), true, dq, dk));
    ABSL_RETURN_IF_ERROR(attention_in_.Backward(call, {dq, dk, dv}));
    ABSL_RETURN_IF_ERROR(attention_norm_.Backward(call, x, norm_dy, gradient, /*add=*/true));
    for (const auto& [from, to] : {std::pair(dq, qkv_.q), {dk, qkv_.k}, {dv, qkv_.v}}) {
      ABSL_RETURN_IF_ERROR(keep(from, to));
    }
    return call.pass.InputGradReady(0);
  }

  absl::Status WeightGradients(const Call& call) const override {
    ABSL_RETURN_IF_ERROR(mlp_out_.WeightGradients(call, {output_gradient_}));
    ABSL_RETURN_IF_ERROR(mlp_in_.WeightGradients(call, {gate_, up_}));
    ABSL_RETURN_IF_ERROR(attention_out_.WeightGradients(call, {middle_gradient_}));
    ABSL_RETURN_IF_ERROR(attention_in_.WeightGradients(call, {qkv_.q, qkv_.k, qkv_.v}));
    ABSL_RETURN_IF_ERROR(mlp_norm_.WeightGradient(call));
    return attention_norm_.WeightGradient(call);
  }

 private:
  AttentionShape ShapeOf(const Call& call) const {
    return space_.ShapeOf(call.tokens() / call.batch.length, call.batch.length);
  }

  const Workspace& space_;
  const Norm attention_norm_, mlp_norm_;
  const LinearGroup attention_in_, attention_out_, mlp_in_, mlp_out_;
  // A backward pass leaves the gradients of `gate_` and `up_` in their place, and if paused of
  // `qkv_`.
  const Qkv qkv_;
  const View middle_, gate_, up_;
  const View output_gradient_, middle_gradient_;
};

class Head final : public Layer {
 public:
  Head(Workspace& space, const fsdp::UnitSpec& unit, const fsdp::UnitSpec* table, bool pauses)
      : space_(space),
        norm_(space, unit, "norm", pauses),
        linear_(space, table ? *table : unit, {table ? "embed_tokens" : "lm_head"}),
        logits_(space.NewRows(space.config.vocab_size)) {}

  absl::StatusOr<View> Forward(const Call& call, View x, View /*y*/) const override {
    ABSL_RETURN_IF_ERROR(norm_.Forward(call, x, linear_.Input(call)));
    ABSL_RETURN_IF_ERROR(linear_.Forward(OnWeight(call), {logits_}));
    return logits_.First(call.tokens() * space_.config.vocab_size);
  }

  absl::Status Backward(const Call& call, View x, View gradient) const override {
    ABSL_RETURN_IF_ERROR(linear_.Backward(OnWeight(call), {logits_}));
    ABSL_RETURN_IF_ERROR(call.table ? call.table->InputGradReady(0) : absl::OkStatus());
    ABSL_RETURN_IF_ERROR(norm_.Backward(call, x, ResidualRows(space_, call, space_.temporary),
                                        gradient, /*add=*/false));
    return call.pass.InputGradReady(0);
  }

  absl::Status WeightGradients(const Call& call) const override {
    ABSL_RETURN_IF_ERROR(linear_.WeightGradients(OnWeight(call), {logits_}));
    return norm_.WeightGradient(call);
  }

 private:
  static Call OnWeight(const Call& call) {
    return {call.stream, call.table ? *call.table : call.pass, nullptr, call.batch};
  }

  const Workspace& space_;
  const Norm norm_;
  const LinearGroup linear_;
  const View logits_;
};

}  // namespace

std::unique_ptr<Layer> NewEmbedding(Workspace& space) { return std::make_unique<Embedding>(space); }

std::unique_ptr<Layer> NewBlock(Workspace& space, const fsdp::UnitSpec& unit, bool pauses) {
  return std::make_unique<Block>(space, unit, pauses);
}

std::unique_ptr<Layer> NewHead(Workspace& space, const fsdp::UnitSpec& unit,
                               const fsdp::UnitSpec* table, bool pauses) {
  return std::make_unique<Head>(space, unit, table, pauses);
}

}  // namespace shard8::models
