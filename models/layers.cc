// A layer is made of parts that find their parameters by name. So a family with more of them adds
// parts here, and parameters in llama_spec.cc.

#include "models/layers.h"

#include <optional>

#include "absl/status/status_macros.h"
#include "models/linear.h"
#include "models/norm.h"

namespace shard8::models {
namespace {

View ResidualRows(const Workspace& space, const Call& call, View rows) {
  return rows.First(call.tokens() * space.config.hidden_size);
}

class Embedding final : public Layer {
 public:
  explicit Embedding(const Workspace& space) : space_(space) {}

  absl::StatusOr<View> Forward(const Call& call, View /*x*/, View y) const override {
    ABSL_RETURN_IF_ERROR(space_.kernels->Embed(call.stream, call.batch.tokens, call.pass->param(0),
                                               ResidualRows(space_, call, y)));
    return View{};
  }

  absl::Status Backward(const Call& call, View /*x*/, View gradient) const override {
    const fsdp::Gradient table = call.pass->grad(0);
    ABSL_RETURN_IF_ERROR(space_.kernels->EmbedBackward(
        call.stream, {.tokens = call.batch.tokens,
                      .dy = ResidualRows(space_, call, gradient),
                      .table_gradient = table.view,
                      .accumulate = table.accumulate,
                      .pad_token = space_.config.pad_token_id.value_or(-1)}));
    return call.pass->GradReady(0);
  }

 private:
  const Workspace& space_;
};

// The norms of each query head and each key head. The layers before them are never joined, so each
// matrix of heads has no gaps.
class HeadNorms {
 public:
  HeadNorms(Workspace& space, const fsdp::UnitSpec& unit, bool pauses)
      : q_norm_(space, unit, "q_norm", pauses),
        k_norm_(space, unit, "k_norm", pauses),
        q_(space.NewRows(space.config.query_size())),
        k_(space.NewRows(space.config.key_size())),
        head_dim_(space.config.head_dim) {}

  // `in`, with the queries and keys that `Forward` writes.
  Qkv Results(Qkv in) const {
    in.q.data = q_.data;
    in.k.data = k_.data;
    return in;
  }

  absl::Status Forward(const Call& call, const Qkv& in) const {
    const auto run = [&](const Norm& norm, View from, View to) {
      return norm.Forward(call, from, {Rows::Of(to, from.count / head_dim_, head_dim_)});
    };
    ABSL_RETURN_IF_ERROR(run(q_norm_, in.q.view(), q_));
    return run(k_norm_, in.k.view(), k_);
  }

  // Replaces the gradients of the results by those of `in`.
  absl::Status Backward(const Call& call, const Qkv& in, const Qkv& gradients) const {
    const View dq = gradients.q.view(), dk = gradients.k.view();
    ABSL_RETURN_IF_ERROR(q_norm_.Backward(call, in.q.view(), dq, dq, /*add=*/false));
    return k_norm_.Backward(call, in.k.view(), dk, dk, /*add=*/false);
  }

  absl::Status WeightGradients(const Call& call) const {
    ABSL_RETURN_IF_ERROR(q_norm_.WeightGradient(call));
    return k_norm_.WeightGradient(call);
  }

 private:
  const Norm q_norm_, k_norm_;
  const View q_, k_;
  const int64_t head_dim_;
};

class Block final : public Layer {
 public:
  Block(Workspace& space, const fsdp::UnitSpec& unit, bool has_rope, bool pauses)
      : space_(space),
        has_rope_(has_rope),
        attention_norm_(space, unit, "input_layernorm", pauses),
        mlp_norm_(space, unit, "post_attention_layernorm", pauses),
        attention_in_(space, unit, kQkvLayers, space.max_tokens),
        attention_out_(space, unit, {"o_proj"}, space.max_tokens,
                       /*keeps_input=*/space.wants_cudnn),
        mlp_in_(space, unit, kGateAndUpLayers, space.max_tokens),
        mlp_out_(space, unit, {"down_proj"}, space.max_tokens),
        qkv_(space.New(space.dtype, attention_in_.rows().count())),
        log_sums_(space.New(DType::kF32, space.wants_cudnn
                                             ? space.max_tokens * space.config.num_attention_heads
                                             : 0)),
        middle_(space.NewRows(space.config.hidden_size)),
        gate_and_up_(space.New(space.dtype, mlp_in_.rows().count())),
        output_gradient_(space.NewRows(pauses ? space.config.hidden_size : 0)),
        middle_gradient_(space.NewRows(pauses ? space.config.hidden_size : 0)) {
    if (space.config.qk_norm) head_norms_.emplace(space, unit, pauses);
  }

  absl::StatusOr<View> Forward(const Call& call, View x, View y) const override {
    const Kernels& kernels = *space_.kernels;
    const auto normalised = [&](const Norm& norm, View from) {
      return [&, from](const Output& to) { return norm.Forward(call, from, to); };
    };
    ABSL_RETURN_IF_ERROR(attention_in_.Forward(call, normalised(attention_norm_, x), qkv_));
    if (head_norms_) {
      ABSL_RETURN_IF_ERROR(head_norms_->Forward(call, QkvIn(call, qkv_)));
    }
    const AttentionTensors tensors = TensorsOf(call);
    ABSL_RETURN_IF_ERROR(Rope(call, /*inverse=*/false, tensors.in));
    ABSL_RETURN_IF_ERROR(
        Fuses(call) ? space_.fused_attention->Forward(call.stream, tensors)
                    : kernels.Attention(call.stream, tensors.shape, tensors.in, tensors.y));
    ABSL_RETURN_IF_ERROR(attention_out_.Forward(call, middle_, /*addend=*/x));

    ABSL_RETURN_IF_ERROR(mlp_in_.Forward(call, normalised(mlp_norm_, middle_), gate_and_up_));
    const auto swiglu = [&](const Output& to) {
      return kernels.SwiGlu(call.stream, MlpPart(call, 0), MlpPart(call, 1), to);
    };
    ABSL_RETURN_IF_ERROR(mlp_out_.Forward(call, swiglu, y, /*addend=*/middle_));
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
    ABSL_RETURN_IF_ERROR(mlp_out_.Backward(call, mlp_out_.GradientsIn(call, gradient)));
    ABSL_ASSIGN_OR_RETURN(const auto of_mlp, mlp_in_.PrepareGradients(call, gate_and_up_));
    ABSL_RETURN_IF_ERROR(kernels.SwiGluBackward(call.stream, dy, MlpPart(call, 0), MlpPart(call, 1),
                                                of_mlp[0], of_mlp[1]));
    ABSL_RETURN_IF_ERROR(mlp_in_.Backward(call, of_mlp));
    ABSL_ASSIGN_OR_RETURN(const auto of_middle, attention_out_.PrepareGradients(call, gradient));
    ABSL_RETURN_IF_ERROR(
        mlp_norm_.Backward(call, middle_, norm_dy, gradient, /*add=*/true, of_middle[0].cast));
    ABSL_RETURN_IF_ERROR(keep(gradient, middle_gradient_));

    ABSL_RETURN_IF_ERROR(attention_out_.Backward(call, of_middle));
    ABSL_ASSIGN_OR_RETURN(const auto of_qkv, AttentionBackward(call, dy));
    ABSL_RETURN_IF_ERROR(attention_in_.Backward(call, of_qkv));
    ABSL_RETURN_IF_ERROR(attention_norm_.Backward(call, x, norm_dy, gradient, /*add=*/true));
    ABSL_RETURN_IF_ERROR(keep(space_.qkv_gradients, qkv_));
    return call.pass->InputGradReady(0);
  }

  absl::Status WeightGradients(const Call& call) const override {
    ABSL_RETURN_IF_ERROR(mlp_out_.WeightGradients(call, output_gradient_));
    ABSL_RETURN_IF_ERROR(mlp_in_.WeightGradients(call, gate_and_up_));
    ABSL_RETURN_IF_ERROR(attention_out_.WeightGradients(call, middle_gradient_));
    ABSL_RETURN_IF_ERROR(attention_in_.WeightGradients(call, qkv_));
    ABSL_RETURN_IF_ERROR(head_norms_ ? head_norms_->WeightGradients(call) : absl::OkStatus());
    ABSL_RETURN_IF_ERROR(mlp_norm_.WeightGradient(call));
    return attention_norm_.WeightGradient(call);
  }

 private:
  AttentionShape ShapeOf(const Call& call) const {
    return AttentionShapeOf(space_.config, call.tokens() / call.batch.length, call.batch.length);
  }
  Qkv QkvIn(const Call& call, View buffer) const {
    return attention_in_.rows().AsQkv(buffer, call.tokens());
  }
  Rows MlpPart(const Call& call, size_t index) const {
    return mlp_in_.rows().Part(gate_and_up_, index, call.tokens());
  }
  AttentionTensors TensorsOf(const Call& call) const {
    const Qkv in = QkvIn(call, qkv_);
    return {ShapeOf(call), head_norms_ ? head_norms_->Results(in) : in, attention_out_.Input(call),
            log_sums_};
  }

  // A plan takes seconds to build, so a sample and a short last batch of validation take the tiles.
  bool Fuses(const Call& call) const {
    return space_.fused_attention != nullptr && call.tokens() == space_.max_tokens;
  }

  absl::Status Rope(const Call& call, bool inverse, const Qkv& qkv,
                    absl::Span<const fp8::CastTarget> casts = {}) const {
    if (!has_rope_) return absl::OkStatus();
    return space_.kernels->Rope(call.stream, ShapeOf(call), space_.rope_table.as<float>(), inverse,
                                qkv, casts);
  }

  // Returns the gradients of the results of `attention_in_`.
  absl::StatusOr<LinearGroup::Outputs> AttentionBackward(const Call& call, View dy) const {
    const View buffer = space_.qkv_gradients;
    const Qkv gradients = QkvIn(call, buffer);
    const AttentionTensors tensors = TensorsOf(call);
    ABSL_RETURN_IF_ERROR(Fuses(call)
                             ? space_.fused_attention->Backward(call.stream, tensors, dy, gradients)
                             : space_.kernels->AttentionBackward(call.stream, tensors.shape,
                                                                 tensors.in, dy, gradients));
    // The rotation either casts or works in place, so it casts only if the casts alone are read.
    if (has_rope_ && !head_norms_ && !call.paused && !attention_in_.has_added_terms()) {
      ABSL_ASSIGN_OR_RETURN(auto outputs, attention_in_.PrepareGradients(call, buffer));
      if (!outputs[0].cast.empty()) {
        ABSL_RETURN_IF_ERROR(Rope(call, /*inverse=*/true, gradients,
                                  {outputs[0].cast, outputs[1].cast, outputs[2].cast}));
        return outputs;
      }
    }
    ABSL_RETURN_IF_ERROR(Rope(call, /*inverse=*/true, gradients));
    if (head_norms_) {
      ABSL_RETURN_IF_ERROR(head_norms_->Backward(call, QkvIn(call, qkv_), gradients));
    }
    return attention_in_.GradientsIn(call, buffer);
  }

  const Workspace& space_;
  const bool has_rope_;
  const Norm attention_norm_, mlp_norm_;
  std::optional<HeadNorms> head_norms_;
  const LinearGroup attention_in_, attention_out_, mlp_in_, mlp_out_;
  // A paused backward pass leaves the gradients of `qkv_` and `gate_and_up_` in their place.
  const View qkv_, log_sums_, middle_, gate_and_up_;
  const View output_gradient_, middle_gradient_;
};

}  // namespace

std::unique_ptr<Layer> NewEmbedding(Workspace& space) { return std::make_unique<Embedding>(space); }

std::unique_ptr<Layer> NewBlock(Workspace& space, const fsdp::UnitSpec& unit, bool has_rope,
                                bool pauses) {
  return std::make_unique<Block>(space, unit, has_rope, pauses);
}

}  // namespace shard8::models
