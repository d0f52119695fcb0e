// The final norm, the head and the loss, in chunks of tokens, so that only one chunk's logits ever
// exist. In training, all of it happens in the backward pass, which has the gradients' buffers.

#include <algorithm>

#include "absl/status/status_macros.h"
#include "models/layers.h"
#include "models/linear.h"
#include "models/norm.h"

namespace shard8::models {
namespace {

class Head final : public Layer {
 public:
  Head(Workspace& space, const fsdp::UnitSpec& unit, const fsdp::UnitSpec* table)
      : space_(space),
        norm_(space, unit, "norm", /*pauses=*/false),
        linear_(space, table ? *table : unit, {table ? "embed_tokens" : "lm_head"},
                space.head_tokens),
        logits_(space.New(space.dtype, space.head_tokens * space.config.vocab_size)) {}

  absl::StatusOr<View> Forward(const Call& call, View x, View /*y*/) const override {
    if (call.phase != Phase::kEvaluation) return View{};
    if (call.batch.targets.empty()) {
      const int64_t last = call.tokens() - 1;
      ABSL_RETURN_IF_ERROR(Logits(ChunkOf(call, last), From(last, x)));
      return logits_.First(space_.config.vocab_size);
    }
    for (int64_t first = 0; first < call.tokens(); first += space_.head_tokens) {
      ABSL_RETURN_IF_ERROR(Loss(ChunkOf(call, first), From(first, x)));
    }
    return View{};
  }

  absl::Status Backward(const Call& call, View x, View gradient) const override {
    for (int64_t first = 0; first < call.tokens(); first += space_.head_tokens) {
      Call chunk = ChunkOf(call, first);
      chunk.phase = Phase::kForward;
      ABSL_RETURN_IF_ERROR(Loss(chunk, From(first, x)));
      ABSL_RETURN_IF_ERROR(linear_.Backward(OnWeight(chunk), linear_.GradientsIn(chunk, logits_)));
      const View dy = space_.temporary.First(chunk.tokens() * space_.config.hidden_size);
      ABSL_RETURN_IF_ERROR(
          norm_.Backward(chunk, From(first, x), dy, From(first, gradient), /*add=*/false));
    }
    ABSL_RETURN_IF_ERROR(call.table ? call.table->InputGradReady(0) : absl::OkStatus());
    return call.pass->InputGradReady(0);
  }

 private:
  static Call OnWeight(Call call) {
    if (call.table != nullptr) call.pass = call.table;
    return call;
  }

  Call ChunkOf(Call call, int64_t first) const {
    const int64_t count = std::min(space_.head_tokens, call.tokens() - first);
    call.chunk = static_cast<int>(first / space_.head_tokens);
    call.last_chunk = first + count == call.tokens();
    for (View* view : {&call.batch.tokens, &call.batch.targets}) {
      if (!view->empty()) *view = view->Slice(first, count);
    }
    return call;
  }

  // The residual stream, or its gradient, from this token on.
  View From(int64_t token, View rows) const {
    const int64_t skipped = token * space_.config.hidden_size;
    return rows.Slice(skipped, rows.count - skipped);
  }

  absl::Status Logits(const Call& chunk, View x) const {
    const auto normalise = [&](const Output& to) { return norm_.Forward(chunk, x, to); };
    return linear_.Forward(OnWeight(chunk), normalise, logits_);
  }

  // Leaves the gradient of the logits in their place.
  absl::Status Loss(const Call& chunk, View x) const {
    ABSL_RETURN_IF_ERROR(Logits(chunk, x));
    return space_.kernels->CrossEntropy(
        chunk.stream, {logits_.First(chunk.tokens() * space_.config.vocab_size),
                       chunk.batch.targets, chunk.loss, chunk.batch.loss_divisor});
  }

  const Workspace& space_;
  const Norm norm_;
  const LinearGroup linear_;
  const View logits_;
};

}  // namespace

std::unique_ptr<Layer> NewHead(Workspace& space, const fsdp::UnitSpec& unit,
                               const fsdp::UnitSpec* table) {
  return std::make_unique<Head>(space, unit, table);
}

}  // namespace shard8::models
