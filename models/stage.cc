#include "models/stage.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/status/status_macros.h"
#include "models/linear.h"

namespace shard8::models {
namespace {

// A parameter's name without "model.layers.N".
std::string_view NameInBlock(const fsdp::ParamSpec& param) {
  return std::string_view{param.name}.substr(param.name.find('.', sizeof("model.layers")));
}

// Whether two blocks keep the same activations, in the same layout.
bool AreAlike(const fsdp::UnitSpec& a, const fsdp::UnitSpec& b) {
  if (CanJoin(a, kQkvLayers) != CanJoin(b, kQkvLayers) ||
      CanJoin(a, kGateAndUpLayers) != CanJoin(b, kGateAndUpLayers)) {
    return false;
  }
  return std::ranges::equal(a.params, b.params, [](const auto& first, const auto& second) {
    return NameInBlock(first) == NameInBlock(second) && first.shape == second.shape &&
           first.dtype == second.dtype && first.recipes() == second.recipes();
  });
}

absl::Status CloseIfOpen(std::optional<fsdp::Pass>& pass) {
  return pass ? std::exchange(pass, std::nullopt)->Close() : absl::OkStatus();
}

}  // namespace

Stage::Stage(Workspace& space, const StepData& data, absl::Span<const fsdp::UnitSpec> units,
             UnitRange range, const pipeline::LocalStage& local, bool holds_table)
    : space_(space),
      data_(data),
      holds_table_(holds_table),
      table_(range.first == 0 ? local.units.front() : local.units.back()),
      slots_(local.slots) {
  const fsdp::UnitSpec* table = units.front().tied ? &units.front() : nullptr;
  const bool pauses = local.splits_backward && !space.options.recompute;
  std::vector<std::pair<const fsdp::UnitSpec*, Activations*>> shared;
  Activations* head = nullptr;
  const auto has_rope = [&](const fsdp::UnitSpec& block) {
    return !space.config.layers_without_rope.contains(&block - &units[1]);
  };
  const auto activations_of = [&](const fsdp::UnitSpec& unit) {
    if (&unit == &units.front()) return &activations_.emplace_back(NewEmbedding(space));
    if (&unit == &units.back()) {
      if (head == nullptr) head = &activations_.emplace_back(NewHead(space, unit, table));
      return head;
    }
    for (const auto& [other, activations] : shared) {
      if (has_rope(unit) == has_rope(*other) && AreAlike(unit, *other)) return activations;
    }
    Activations* own = &activations_.emplace_back(NewBlock(space, unit, has_rope(unit), pauses));
    if (space.options.recompute) shared.emplace_back(&unit, own);
    return own;
  };
  for (std::vector<Turn>& slot : slots_) {
    for (int index = range.first; index < range.end; ++index) {
      const fsdp::UnitSpec& unit = units[index];
      Turn& turn = slot.emplace_back();
      turn.embeds = index == 0;
      turn.is_block = !turn.embeds && &unit != &units.back();
      turn.uses_table = table != nullptr && (turn.embeds || &unit == &units.back());
      if (&unit != table) turn.unit = local.units[index - range.first];
      turn.needs_backward = turn.embeds ? unit.params[0].trainable : unit.needs_backward();
      turn.activations = activations_of(unit);
      // The first layer's input is the caller's.
      if (index > range.first) turn.input = space.NewRows(space.config.hidden_size);
    }
  }
}

// The table opens first and closes last, as in `Step::Idle`.
absl::Status Stage::Open(Turn& turn, OpenPass open) {
  if (turn.uses_table) turn.table = std::exchange(held_table_, std::nullopt);
  if (turn.uses_table && !turn.table.has_value()) {
    ABSL_ASSIGN_OR_RETURN(turn.table, open(table_));
  }
  if (turn.unit.has_value()) {
    ABSL_ASSIGN_OR_RETURN(turn.pass, open(*turn.unit));
  }
  return absl::OkStatus();
}

absl::Status Stage::Close(Turn& turn) {
  ABSL_RETURN_IF_ERROR(CloseIfOpen(turn.pass));
  if (holds_table_ && turn.uses_table) held_table_ = std::exchange(turn.table, std::nullopt);
  return CloseIfOpen(turn.table);
}

Call Stage::CallFor(Stream& stream, const pipeline::Work& work, Phase phase) const {
  if (work.idle) return {.stream = stream};
  return {.stream = stream,
          .batch = data_.batches[work.round],
          .loss = data_.losses.as<float>() + work.microbatch.value(),
          .phase = phase};
}

absl::StatusOr<View> Stage::Walk(OpenPass open, const Call& call, const pipeline::Work& work) {
  std::vector<Turn>& turns = slots_[work.slot];
  turns.front().input = work.input;
  View logits;
  for (Turn& turn : turns) {
    ABSL_RETURN_IF_ERROR(Open(turn, open));
    if (!work.idle) {
      const View output = &turn == &turns.back() ? work.output : (&turn + 1)->input;
      ABSL_ASSIGN_OR_RETURN(logits,
                            turn.activations->layer->Forward(turn.On(call), turn.input, output));
      turn.activations->owner = &turn;
    }
    ABSL_RETURN_IF_ERROR(Close(turn));
  }
  ABSL_RETURN_IF_ERROR(CloseIfOpen(held_table_));
  return logits;
}

absl::StatusOr<View> Stage::Evaluate(fsdp::ShardManager& shards, Stream& stream, const Batch& batch,
                                     View loss, View input, View output) {
  const auto open = [&](fsdp::UnitId unit) { return shards.Evaluate(unit, stream); };
  return Walk(open, {.stream = stream, .batch = batch, .loss = loss.as<float>()},
              {.input = input, .output = output});
}

absl::Status Stage::Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) {
  const auto open = [&](fsdp::UnitId unit) { return step.Forward(unit, work.microbatch, stream); };
  return Walk(open, CallFor(stream, work, Phase::kForward), work).status();
}

absl::Status Stage::Propagate(fsdp::Step& step, Stream& stream, const pipeline::Work& work,
                              bool pause) {
  const View gradient = space_.residual_gradient;
  ABSL_RETURN_IF_ERROR(
      stream.Copy(work.output_gradient, gradient.First(work.output_gradient.count)));
  for (Turn& turn : slots_[work.slot] | std::views::reverse) {
    if (!turn.needs_backward) break;
    auto& [layer, owner] = *turn.activations;
    // The embedding has no input gradient to wait for, and the head computes its logits only now.
    const fsdp::BackwardOptions options = {.inputs = turn.embeds ? 0 : 1,
                                           .paused = pause && turn.is_block,
                                           .recomputes = !turn.is_block || owner != &turn};
    ABSL_RETURN_IF_ERROR(Open(turn, [&](fsdp::UnitId unit) {
      return step.Backward(unit, work.microbatch, stream, options);
    }));
    if (!work.idle) {
      Call call = turn.On(CallFor(stream, work, Phase::kBackward));
      call.paused = options.paused;
      if (std::exchange(owner, nullptr) != &turn) {
        ABSL_RETURN_IF_ERROR(layer->Forward(call, turn.input, /*y=*/{}).status());
      }
      ABSL_RETURN_IF_ERROR(layer->Backward(call, turn.input, gradient));
    }
    ABSL_RETURN_IF_ERROR(options.paused ? absl::OkStatus() : Close(turn));
  }
  ABSL_RETURN_IF_ERROR(CloseIfOpen(held_table_));
  return stream.Copy(gradient.First(work.input_gradient.count), work.input_gradient);
}

absl::Status Stage::WeightGradients(fsdp::Step& /*step*/, Stream& stream,
                                    const pipeline::Work& work) {
  for (Turn& turn : slots_[work.slot] | std::views::reverse) {
    if (!turn.pass.has_value()) continue;
    ABSL_RETURN_IF_ERROR(turn.pass->Resume());
    if (!work.idle) {
      ABSL_RETURN_IF_ERROR(turn.activations->layer->WeightGradients(
          turn.On(CallFor(stream, work, Phase::kBackward))));
    }
    ABSL_RETURN_IF_ERROR(Close(turn));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
