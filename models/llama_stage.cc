#include "models/llama_stage.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace shard8::models {
namespace {

LlamaLayers::Call CallOf(Stream& stream, fsdp::Pass& pass, const Batch& batch) {
  return {stream, pass, batch.tokens.count / batch.length, batch.length};
}

fsdp::Pass* PointerTo(std::optional<fsdp::Pass>& pass) { return pass ? &*pass : nullptr; }

absl::Status Close(std::optional<fsdp::Pass>& pass) {
  return pass ? std::exchange(pass, std::nullopt)->Close() : absl::OkStatus();
}

}  // namespace

LlamaStage::LlamaStage(StageContext& context, absl::Span<const fsdp::UnitSpec> units, int first,
                       int end, const pipeline::LocalStage& local)
    : context_(context), slots_(local.slots) {
  const int head = static_cast<int>(units.size()) - 1;
  for (int unit = first; unit < end; ++unit) {
    const Part part = unit == 0 ? Part::kEmbedding : unit < head ? Part::kBlock : Part::kHead;
    const bool needs_backward =
        unit == 0 ? units[0].params[0].trainable : units[unit].needs_backward();
    pieces_.push_back({part, local.units[unit - first], needs_backward});
  }
  if (end > head && units[0].tied) table_ = first == 0 ? local.units.front() : local.units.back();

  const bool pauses = local.splits_backward && !context.recompute;
  const int first_block = std::max(first, 1);
  const auto blocks = units.subspan(first_block, std::max(std::min(end, head) - first_block, 0));
  for (Slot& slot : slots_) {
    slot.inputs.resize(pieces_.size());
    slot.paused.resize(pieces_.size());
    for (size_t i = 1; i < pieces_.size(); ++i) slot.inputs[i] = context.layers.NewResidual();
    if (end > head) slot.head = context.layers.NewHeadActivations(pauses);
    if (context.recompute && &slot != slots_.data()) {
      slot.blocks = slots_.front().blocks;
      continue;
    }
    slot.blocks = context.layers.NewActivations(blocks, context.recompute, pauses);
    slot.blocks.insert(slot.blocks.begin(), first_block - first, BlockActivations());
  }
}

absl::StatusOr<View> LlamaStage::Run(OpenPass open, bool training, Stream& stream,
                                     const Batch& batch, const pipeline::Work& work) {
  const LlamaLayers& layers = context_.layers;
  Slot& slot = slots_[work.slot];
  slot.inputs.front() = work.input;
  View logits;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(fsdp::Pass pass, open(pieces_[i].unit));
    LlamaLayers::Call call = CallOf(stream, pass, batch);
    call.trains_without_backward = training && !pieces_[i].needs_backward;
    const View output = i + 1 < pieces_.size() ? slot.inputs[i + 1] : work.output;
    if (pieces_[i].part == Part::kEmbedding) {
      ABSL_RETURN_IF_ERROR(layers.Embed(call, batch.tokens, output));
    } else if (pieces_[i].part == Part::kBlock) {
      ABSL_RETURN_IF_ERROR(layers.Block(call, slot.inputs[i], slot.blocks[i], output));
    } else {
      std::optional<fsdp::Pass> table;
      if (table_.has_value()) {
        ABSL_ASSIGN_OR_RETURN(table, open(*table_));
      }
      ABSL_ASSIGN_OR_RETURN(logits, layers.Head(call, PointerTo(table), slot.inputs[i], slot.head));
      ABSL_RETURN_IF_ERROR(Close(table));
    }
    ABSL_RETURN_IF_ERROR(pass.Close());
  }
  return logits;
}

absl::Status LlamaStage::Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) {
  const Batch& batch = context_.batches[work.round];
  const auto open = [&](fsdp::UnitId unit) { return step.Forward(unit, work.microbatch, stream); };
  ABSL_ASSIGN_OR_RETURN(const View logits, Run(open, /*training=*/true, stream, batch, work));
  if (logits.empty()) return absl::OkStatus();
  return context_.kernels->CrossEntropy(
      stream, {logits, batch.targets, context_.losses.as<float>() + work.microbatch.value()});
}

absl::Status LlamaStage::Propagate(fsdp::Step& step, Stream& stream, const pipeline::Work& work,
                                   bool pause) {
  const LlamaLayers& layers = context_.layers;
  const Batch& batch = context_.batches[work.round];
  const View gradient = context_.gradient;
  Slot& slot = slots_[work.slot];
  ABSL_RETURN_IF_ERROR(
      stream.Copy(work.output_gradient, gradient.First(work.output_gradient.count)));
  for (int i = static_cast<int>(pieces_.size()) - 1; i >= 0 && pieces_[i].needs_backward; --i) {
    // The embedding has no input gradient to wait for, and no product to put off.
    const bool embeds = pieces_[i].part == Part::kEmbedding;
    const fsdp::BackwardOptions options = {.inputs = embeds ? 0 : 1, .paused = pause && !embeds};
    std::optional<fsdp::Pass>& pass = slot.paused[i];
    ABSL_ASSIGN_OR_RETURN(pass, step.Backward(pieces_[i].unit, work.microbatch, stream, options));
    LlamaLayers::Call call = CallOf(stream, *pass, batch);
    call.paused = options.paused;
    if (embeds) {
      ABSL_RETURN_IF_ERROR(layers.EmbedBackward(call, batch.tokens, gradient));
    } else if (pieces_[i].part == Part::kBlock) {
      if (context_.recompute) {
        ABSL_RETURN_IF_ERROR(
            layers.Block(call, slot.inputs[i], slot.blocks[i], context_.recomputed));
      }
      ABSL_RETURN_IF_ERROR(layers.BlockBackward(call, slot.inputs[i], slot.blocks[i], gradient));
    } else {
      if (table_.has_value()) {
        ABSL_ASSIGN_OR_RETURN(slot.paused_table,
                              step.Backward(*table_, work.microbatch, stream, options));
      }
      ABSL_RETURN_IF_ERROR(layers.HeadBackward(call, PointerTo(slot.paused_table), slot.inputs[i],
                                               slot.head, gradient));
      ABSL_RETURN_IF_ERROR(pause ? absl::OkStatus() : Close(slot.paused_table));
    }
    ABSL_RETURN_IF_ERROR(options.paused ? absl::OkStatus() : Close(pass));
  }
  return stream.Copy(gradient.First(work.input_gradient.count), work.input_gradient);
}

absl::Status LlamaStage::Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) {
  return Propagate(step, stream, work, /*pause=*/false);
}

absl::Status LlamaStage::InputGradients(fsdp::Step& step, Stream& stream,
                                        const pipeline::Work& work) {
  return Propagate(step, stream, work, /*pause=*/!context_.recompute);
}

absl::Status LlamaStage::WeightGradients(fsdp::Step& /*step*/, Stream& stream,
                                         const pipeline::Work& work) {
  Slot& slot = slots_[work.slot];
  for (int i = static_cast<int>(pieces_.size()) - 1; i >= 0; --i) {
    std::optional<fsdp::Pass>& pass = slot.paused[i];
    if (!pass.has_value()) continue;
    ABSL_RETURN_IF_ERROR(pass->Resume());
    const LlamaLayers::Call call = CallOf(stream, *pass, context_.batches[work.round]);
    if (pieces_[i].part == Part::kBlock) {
      ABSL_RETURN_IF_ERROR(context_.layers.BlockWeightGradients(call, slot.blocks[i]));
    } else {
      std::optional<fsdp::Pass>& table = slot.paused_table;
      ABSL_RETURN_IF_ERROR(table ? table->Resume() : absl::OkStatus());
      ABSL_RETURN_IF_ERROR(context_.layers.HeadWeightGradients(call, PointerTo(table), slot.head));
      ABSL_RETURN_IF_ERROR(Close(table));
    }
    ABSL_RETURN_IF_ERROR(Close(pass));
  }
  return absl::OkStatus();
}

}  // namespace shard8::models
