#include "models/llama_layers.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "models/rope.h"

namespace shard8::models {
namespace {

// Whether two blocks keep the same activations.
bool AreAlike(const fsdp::UnitSpec& a, const fsdp::UnitSpec& b) {
  return std::ranges::equal(a.params, b.params, [](const auto& first, const auto& second) {
    return first.dtype == second.dtype && first.recipe == second.recipe;
  });
}

// Reports a gradient that a paused pass kept, unless the parameter is frozen.
absl::Status Deliver(const LlamaLayers::Call& call, int param, View kept) {
  const View gradient = call.pass.grad(param).view;
  if (gradient.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(call.stream.Copy(kept, gradient));
  return call.pass.GradReady(param);
}

}  // namespace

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
}

absl::Status LlamaLayers::UploadRopeTable(Stream& stream) const {
  return stream.Upload(RopeTable(config_, max_length_).data(), rope_table_);
}

BlockActivations LlamaLayers::NewBlockActivations(const fsdp::UnitSpec& block, bool pauses) {
  const int64_t hidden = config_.hidden_size;
  const int64_t intermediate = config_.intermediate_size;
  const auto input_of = [&](absl::Span<const int> weights) {
    return NewLinearInput(block, weights, max_tokens_, passing_, passing_cast_, arena_);
  };
  BlockActivations saved = {
      .attention_in = input_of({kQuery, kKey, kValue}),
      .attention_out = input_of({kOutput}),
      .mlp_in = input_of({kGate, kUp}),
      .mlp_hidden = input_of({kDown}),
      .qkv = {New(config_.query_size()), New(config_.key_size()), New(config_.key_size())},
      .middle = New(hidden),
      .gate = New(intermediate),
      .up = New(intermediate)};
  if (!pauses) return saved;
  saved.output_gradient = New(hidden);
  saved.middle_gradient = New(hidden);
  saved.attention_norm_gradient = arena_.New(DType::kF32, hidden);
  saved.mlp_norm_gradient = arena_.New(DType::kF32, hidden);
  return saved;
}

std::vector<BlockActivations> LlamaLayers::NewActivations(absl::Span<const fsdp::UnitSpec> blocks,
                                                          bool shared, bool pauses) {
  std::vector<BlockActivations> saved;
  for (const fsdp::UnitSpec& block : blocks) {
    const auto is_alike = [&](const fsdp::UnitSpec& other) { return AreAlike(block, other); };
    const auto* first = shared ? std::ranges::find_if(blocks, is_alike) : &block;
    saved.push_back(first < &block ? saved[first - blocks.begin()]
                                   : NewBlockActivations(block, pauses));
  }
  return saved;
}

HeadActivations LlamaLayers::NewHeadActivations(bool pauses) {
  const int64_t hidden = config_.hidden_size;
  return {
      {hidden, New(hidden)}, New(config_.vocab_size), arena_.New(DType::kF32, pauses ? hidden : 0)};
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

// Takes the gradient of the norm's output from `passing_`. The weight's comes from the same kernel,
// so a paused pass leaves it in `kept`.
absl::Status LlamaLayers::NormBackward(const Call& call, int param, View x, View dx, bool add,
                                       View kept) const {
  const int64_t count = call.tokens() * config_.hidden_size;
  const fsdp::Gradient gradient = call.paused ? fsdp::Gradient{kept} : call.pass.grad(param);
  ABSL_RETURN_IF_ERROR(
      kernels_->RmsNormBackward(call.stream, {.x = x.First(count),
                                              .weight = call.pass.param(param),
                                              .epsilon = static_cast<float>(config_.rms_norm_eps),
                                              .dy = passing_.First(count),
                                              .dx = dx.First(count),
                                              .add_to_dx = add,
                                              .weight_gradient = gradient.view,
                                              .accumulate = gradient.accumulate}));
  return call.paused || gradient.view.empty() ? absl::OkStatus() : call.pass.GradReady(param);
}

// Leaves the gradient of `x` in `passing_`.
absl::Status LlamaLayers::Backward(const Call& call, const LinearInput& x,
                                   absl::Span<const LinearOutput> outputs) const {
  return LinearBackward(call.stream, call.pass, x, call.tokens(), outputs, passing_cast_, passing_);
}

absl::Status LlamaLayers::WeightGradients(const Call& call, const LinearInput& x,
                                          absl::Span<const LinearOutput> outputs) const {
  return LinearBackward(call.stream, call.pass, x, call.tokens(), outputs, passing_cast_, {});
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
  const auto keep = [&](View from, View to) {
    return call.paused ? stream.Copy(from, to.First(from.count)) : absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(keep(gradient, saved.output_gradient));
  ABSL_RETURN_IF_ERROR(Backward(call, saved.mlp_hidden, {{kDown, gradient}}));
  ABSL_RETURN_IF_ERROR(kernels_->SwiGluBackward(
      stream, passing_.First(call.tokens() * config_.intermediate_size), saved.gate, saved.up));
  ABSL_RETURN_IF_ERROR(Backward(call, saved.mlp_in, {{kGate, saved.gate}, {kUp, saved.up}}));
  ABSL_RETURN_IF_ERROR(
      NormBackward(call, kMlpNorm, saved.middle, gradient, /*add=*/true, saved.mlp_norm_gradient));
  ABSL_RETURN_IF_ERROR(keep(gradient, saved.middle_gradient));

  const auto& [dq, dk, dv] = qkv_gradients_;
  ABSL_RETURN_IF_ERROR(Backward(call, saved.attention_out, {{kOutput, gradient}}));
  ABSL_RETURN_IF_ERROR(
      kernels_->AttentionBackward(stream, ShapeOf(call), saved.qkv, passing_, qkv_gradients_));
  ABSL_RETURN_IF_ERROR(
      kernels_->Rope(stream, ShapeOf(call), rope_table_.as<float>(), true, dq, dk));
  ABSL_RETURN_IF_ERROR(
      Backward(call, saved.attention_in, {{kQuery, dq}, {kKey, dk}, {kValue, dv}}));
  ABSL_RETURN_IF_ERROR(
      NormBackward(call, kAttentionNorm, x, gradient, /*add=*/true, saved.attention_norm_gradient));
  const auto& [q, k, v] = saved.qkv;
  for (const auto& [from, to] : {std::pair(dq, q), {dk, k}, {dv, v}}) {
    ABSL_RETURN_IF_ERROR(keep(from, to));
  }
  return call.pass.InputGradReady(0);
}

absl::Status LlamaLayers::BlockWeightGradients(const Call& call,
                                               const BlockActivations& saved) const {
  const auto& [dq, dk, dv] = saved.qkv;
  ABSL_RETURN_IF_ERROR(WeightGradients(call, saved.mlp_hidden, {{kDown, saved.output_gradient}}));
  ABSL_RETURN_IF_ERROR(WeightGradients(call, saved.mlp_in, {{kGate, saved.gate}, {kUp, saved.up}}));
  ABSL_RETURN_IF_ERROR(
      WeightGradients(call, saved.attention_out, {{kOutput, saved.middle_gradient}}));
  ABSL_RETURN_IF_ERROR(
      WeightGradients(call, saved.attention_in, {{kQuery, dq}, {kKey, dk}, {kValue, dv}}));
  ABSL_RETURN_IF_ERROR(Deliver(call, kMlpNorm, saved.mlp_norm_gradient));
  return Deliver(call, kAttentionNorm, saved.attention_norm_gradient);
}

absl::StatusOr<View> LlamaLayers::Head(const Call& call, const fsdp::Pass* tied, View x,
                                       const HeadActivations& saved) const {
  ABSL_RETURN_IF_ERROR(Norm(call, kFinalNorm, x, saved.in));
  ABSL_RETURN_IF_ERROR(LinearForward(call.stream, tied != nullptr ? *tied : call.pass, saved.in,
                                     call.tokens(), {{tied != nullptr ? 0 : kHead, saved.logits}}));
  return saved.logits.First(call.tokens() * config_.vocab_size);
}

absl::Status LlamaLayers::HeadBackward(const Call& call, fsdp::Pass* tied, View x,
                                       const HeadActivations& saved, View dx) const {
  if (tied == nullptr) {
    ABSL_RETURN_IF_ERROR(Backward(call, saved.in, {{kHead, saved.logits}}));
  } else {
    ABSL_RETURN_IF_ERROR(
        Backward({call.stream, *tied, call.sequences, call.length}, saved.in, {{0, saved.logits}}));
    ABSL_RETURN_IF_ERROR(tied->InputGradReady(0));
  }
  ABSL_RETURN_IF_ERROR(NormBackward(call, kFinalNorm, x, dx, /*add=*/false, saved.norm_gradient));
  return call.pass.InputGradReady(0);
}

absl::Status LlamaLayers::HeadWeightGradients(const Call& call, fsdp::Pass* tied,
                                              const HeadActivations& saved) const {
  ABSL_RETURN_IF_ERROR(WeightGradients(
      {call.stream, tied != nullptr ? *tied : call.pass, call.sequences, call.length}, saved.in,
      {{tied != nullptr ? 0 : kHead, saved.logits}}));
  return Deliver(call, kFinalNorm, saved.norm_gradient);
}

}  // namespace shard8::models
