#include "models/llama_layers.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "models/rope.h"

namespace shard8::models {

LlamaLayers::LlamaLayers(const Kernels* kernels, const LlamaConfig& config,
                         absl::Span<const fsdp::UnitSpec> units, int64_t max_sequences,
                         int64_t max_length, Arena& arena)
    : kernels_(kernels),
      config_(config),
      dtype_(ActivationTypeOf(units)),
      max_length_(max_length),
      max_tokens_(max_sequences * max_length),
      arena_(arena) {
  const int64_t widest =
      std::max({config.hidden_size, config.query_size(), config.intermediate_size});
  rope_table_ = arena.New(DType::kF32, max_length * config.head_dim);
  passing_ = New(widest);
  passing_cast_ = NewPassingCast(units, max_tokens_, arena);
  qkv_gradients_ = {New(config.query_size()), New(config.key_size()), New(config.key_size())};
  head_in_ = {config.hidden_size, New(config.hidden_size)};
  logits_ = New(config.vocab_size);
}

absl::Status LlamaLayers::UploadRopeTable(Stream& stream) const {
  return stream.Upload(RopeTable(config_, max_length_).data(), rope_table_);
}

BlockActivations LlamaLayers::NewBlockActivations(const fsdp::UnitSpec& block) {
  const int64_t hidden = config_.hidden_size;
  const int64_t intermediate = config_.intermediate_size;
  const auto input_of = [&](absl::Span<const int> weights) {
    return NewLinearInput(block, weights, max_tokens_, passing_, passing_cast_, arena_);
  };
  return {.attention_in = input_of({kQuery, kKey, kValue}),
          .attention_out = input_of({kOutput}),
          .mlp_in = input_of({kGate, kUp}),
          .mlp_hidden = input_of({kDown}),
          .qkv = {New(config_.query_size()), New(config_.key_size()), New(config_.key_size())},
          .middle = New(hidden),
          .gate = New(intermediate),
          .up = New(intermediate)};
}

AttentionShape LlamaLayers::ShapeOf(const Call& call) const {
  return {call.sequences, call.length, config_.num_attention_heads, config_.num_key_value_heads,
          config_.head_dim};
}

absl::Status LlamaLayers::Norm(const Call& call, int param, View x, const LinearInput& y) const {
  const View out = y.Rows(call.tokens());
  return kernels_->RmsNorm(call.stream, x.First(out.count), call.pass.param(param),
                           static_cast<float>(config_.rms_norm_eps), out);
}

// Takes the gradient of the norm's output from `passing_`.
absl::Status LlamaLayers::NormBackward(const Call& call, int param, View x, View dx,
                                       bool add) const {
  const int64_t count = call.tokens() * config_.hidden_size;
  const fsdp::Gradient gradient = call.pass.grad(param);
  ABSL_RETURN_IF_ERROR(
      kernels_->RmsNormBackward(call.stream, {.x = x.First(count),
                                              .weight = call.pass.param(param),
                                              .epsilon = static_cast<float>(config_.rms_norm_eps),
                                              .dy = passing_.First(count),
                                              .dx = dx.First(count),
                                              .add_to_dx = add,
                                              .weight_gradient = gradient.view,
                                              .accumulate = gradient.accumulate}));
  return gradient.view.empty() ? absl::OkStatus() : call.pass.GradReady(param);
}

// Leaves the gradient of `x` in `passing_`.
absl::Status LlamaLayers::Backward(const Call& call, const LinearInput& x,
                                   absl::Span<const LinearOutput> outputs) const {
  return LinearBackward(call.stream, call.pass, x, call.tokens(), outputs, passing_cast_, passing_);
}

absl::Status LlamaLayers::Embed(const Call& call, View tokens, View y) const {
  return kernels_->Embed(call.stream, tokens, call.pass.param(0),
                         y.First(call.tokens() * config_.hidden_size));
}

absl::Status LlamaLayers::EmbedBackward(const Call& call, View tokens, View dy) const {
  const fsdp::Gradient gradient = call.pass.grad(0);
  if (gradient.view.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(
      kernels_->EmbedBackward(call.stream, {.tokens = tokens,
                                            .dy = dy.First(call.tokens() * config_.hidden_size),
                                            .table_gradient = gradient.view,
                                            .accumulate = gradient.accumulate,
                                            .pad_token = config_.pad_token_id.value_or(-1)}));
  return call.pass.GradReady(0);
}

absl::Status LlamaLayers::Block(const Call& call, View x, const BlockActivations& saved,
                                View y) const {
  Stream& stream = call.stream;
  const auto linear = [&](const LinearInput& in, absl::Span<const LinearOutput> outputs) {
    return LinearForward(stream, call.pass, in, call.tokens(), outputs,
                         call.trains_without_backward);
  };
  const auto& [q, k, v] = saved.qkv;
  ABSL_RETURN_IF_ERROR(Norm(call, kAttentionNorm, x, saved.attention_in));
  ABSL_RETURN_IF_ERROR(linear(saved.attention_in, {{kQuery, q}, {kKey, k}, {kValue, v}}));
  ABSL_RETURN_IF_ERROR(kernels_->Rope(stream, ShapeOf(call), rope_table_.as<float>(), false, q, k));
  ABSL_RETURN_IF_ERROR(
      kernels_->Attention(stream, ShapeOf(call), saved.qkv, saved.attention_out.values));
  ABSL_RETURN_IF_ERROR(linear(saved.attention_out, {{kOutput, saved.middle, x}}));

  ABSL_RETURN_IF_ERROR(Norm(call, kMlpNorm, saved.middle, saved.mlp_in));
  ABSL_RETURN_IF_ERROR(linear(saved.mlp_in, {{kGate, saved.gate}, {kUp, saved.up}}));
  ABSL_RETURN_IF_ERROR(
      kernels_->SwiGlu(stream, saved.gate, saved.up, saved.mlp_hidden.Rows(call.tokens())));
  return linear(saved.mlp_hidden, {{kDown, y, saved.middle}});
}

absl::Status LlamaLayers::BlockBackward(const Call& call, View x, const BlockActivations& saved,
                                        View gradient) const {
  Stream& stream = call.stream;
  ABSL_RETURN_IF_ERROR(Backward(call, saved.mlp_hidden, {{kDown, gradient}}));
  ABSL_RETURN_IF_ERROR(kernels_->SwiGluBackward(
      stream, passing_.First(call.tokens() * config_.intermediate_size), saved.gate, saved.up));
  ABSL_RETURN_IF_ERROR(Backward(call, saved.mlp_in, {{kGate, saved.gate}, {kUp, saved.up}}));
  ABSL_RETURN_IF_ERROR(NormBackward(call, kMlpNorm, saved.middle, gradient, /*add=*/true));

  const auto& [dq, dk, dv] = qkv_gradients_;
  ABSL_RETURN_IF_ERROR(Backward(call, saved.attention_out, {{kOutput, gradient}}));
  ABSL_RETURN_IF_ERROR(
      kernels_->AttentionBackward(stream, ShapeOf(call), saved.qkv, passing_, qkv_gradients_));
  ABSL_RETURN_IF_ERROR(
      kernels_->Rope(stream, ShapeOf(call), rope_table_.as<float>(), true, dq, dk));
  ABSL_RETURN_IF_ERROR(
      Backward(call, saved.attention_in, {{kQuery, dq}, {kKey, dk}, {kValue, dv}}));
  ABSL_RETURN_IF_ERROR(NormBackward(call, kAttentionNorm, x, gradient, /*add=*/true));
  return call.pass.InputGradReady(0);
}

absl::StatusOr<View> LlamaLayers::Head(const Call& call, const fsdp::Pass* tied, View x) const {
  ABSL_RETURN_IF_ERROR(Norm(call, kFinalNorm, x, head_in_));
  ABSL_RETURN_IF_ERROR(LinearForward(call.stream, tied != nullptr ? *tied : call.pass, head_in_,
                                     call.tokens(), {{tied != nullptr ? 0 : kHead, logits_}}));
  return logits_.First(call.tokens() * config_.vocab_size);
}

absl::Status LlamaLayers::HeadBackward(const Call& call, fsdp::Pass* tied, View x, View dx) const {
  if (tied == nullptr) {
    ABSL_RETURN_IF_ERROR(Backward(call, head_in_, {{kHead, logits_}}));
  } else {
    ABSL_RETURN_IF_ERROR(
        Backward({call.stream, *tied, call.sequences, call.length}, head_in_, {{0, logits_}}));
    ABSL_RETURN_IF_ERROR(tied->InputGradReady(0));
  }
  ABSL_RETURN_IF_ERROR(NormBackward(call, kFinalNorm, x, dx, /*add=*/false));
  return call.pass.InputGradReady(0);
}

}  // namespace shard8::models
