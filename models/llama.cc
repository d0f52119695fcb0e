#include "models/llama.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace shard8::models {

absl::Status CheckBatchSize(const LlamaOptions& options) {
  constexpr int64_t kMaxTokens = 1 << 24;
  if (options.max_sequences <= kMaxTokens / options.max_length) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("a microbatch holds from 1 to %d tokens, not %d sequences of %d", kMaxTokens,
                      options.max_sequences, options.max_length));
}

Llama::Llama(const LlamaSpec& spec, const pipeline::Placement* placement, Device* device,
             DeviceKind kind)
    : space_(spec.config, spec.units, spec.options, device, kind) {
  const auto units = static_cast<int>(spec.units.size());
  const auto add_stage = [&](const pipeline::LocalStage& local, int stages) {
    stages_.push_back(std::make_unique<Stage>(space_, data_, spec.units,
                                              UnitsOfStage(local.stage, stages, units), local,
                                              /*holds_table=*/placement == nullptr));
  };
  if (placement == nullptr) {
    pipeline::LocalStage whole = {.slots = 1};
    for (int unit = 0; unit < units; ++unit) whole.units.emplace_back(unit);
    add_stage(whole, 1);
    return;
  }
  for (const pipeline::LocalStage& local : placement->stages()) {
    add_stage(local, static_cast<int>(placement->shape().rank_of_stage.size()));
  }
  last_logits_ = space_.arena.New(space_.dtype, spec.config.vocab_size, Purpose::kWorkspace);
}

absl::StatusOr<std::unique_ptr<Llama>> Llama::Create(const LlamaSpec& spec, const comm::Mesh& mesh,
                                                     Stream& stream,
                                                     const fsdp::Options& sharding) {
  std::unique_ptr<fsdp::ShardManager> shards;
  std::unique_ptr<pipeline::Runner> runner;
  if (spec.pipeline.has_value()) {
    ABSL_ASSIGN_OR_RETURN(runner, pipeline::Runner::Create(mesh, spec.pipeline->schedule,
                                                           spec.pipeline->stages, sharding));
  } else {
    ABSL_ASSIGN_OR_RETURN(shards, fsdp::ShardManager::Create(mesh, spec.units, sharding));
  }
  Device& device = stream.device();
  std::unique_ptr<Llama> llama(
      new Llama(spec, runner ? &runner->placement() : nullptr, &device, device.kind()));
  llama->stream_ = &stream;
  llama->shards_ = std::move(shards);
  llama->runner_ = std::move(runner);
  ABSL_RETURN_IF_ERROR(llama->space_.Start(stream));
  return llama;
}

BufferArena Llama::Plan(const LlamaSpec& spec, const pipeline::Placement* placement,
                        DeviceKind kind) {
  return std::move(Llama(spec, placement, /*device=*/nullptr, kind).space_.arena);
}

absl::Status Llama::Check(const Batch& batch) const {
  const LlamaOptions& options = space_.options;
  const int64_t count = batch.tokens.count;
  if (count > 0 && batch.length > 0 && batch.length <= options.max_length &&
      count % batch.length == 0 && count / batch.length <= options.max_sequences) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("a batch is up to %d sequences of up to %d tokens, not %d in sequences of %d",
                      options.max_sequences, options.max_length, count, batch.length));
}

absl::Status Llama::Train(fsdp::Step& step, absl::Span<const Batch> batches, View losses) {
  for (const Batch& batch : batches) ABSL_RETURN_IF_ERROR(Check(batch));
  data_ = {batches, losses};
  if (runner_ != nullptr) {
    std::vector<pipeline::Stage*> stages;
    stages.reserve(stages_.size());
    for (const auto& stage : stages_) stages.push_back(stage.get());
    return runner_->Run(step, *stream_, stages);
  }
  for (int round = 0; round < std::ssize(batches); ++round) {
    const pipeline::Work work = {.microbatch = step.microbatch(round), .round = round};
    ABSL_RETURN_IF_ERROR(stages_[0]->Forward(step, *stream_, work));
    ABSL_RETURN_IF_ERROR(stages_[0]->Backward(step, *stream_, work));
  }
  return step.has_idle_round() ? step.Idle(*stream_) : absl::OkStatus();
}

absl::StatusOr<View> Llama::Logits(const Batch& batch) {
  ABSL_RETURN_IF_ERROR(Check(batch));
  View logits;
  const auto forward = [&](int stage, View input, View output) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(logits,
                          stages_[stage]->Evaluate(shards(), *stream_, batch, input, output));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(runner_ ? runner_->Evaluate(*stream_, forward) : forward(0, {}, {}));
  return logits;
}

absl::Status Llama::Evaluate(const Batch& batch, View loss) {
  ABSL_ASSIGN_OR_RETURN(const View logits, Logits(batch));
  if (logits.empty()) return absl::OkStatus();
  return space_.kernels->CrossEntropy(*stream_, {logits, batch.targets, loss.as<float>()});
}

absl::StatusOr<View> Llama::LastLogits(const Batch& batch) {
  ABSL_ASSIGN_OR_RETURN(const View logits, Logits(batch));
  const int64_t width = logits.empty() ? 0 : space_.config.vocab_size;
  const View row = logits.Slice(logits.count - width, width);
  if (runner_ == nullptr) return row;
  ABSL_RETURN_IF_ERROR(stream_->Copy(row, last_logits_.First(width)));
  const comm::Rank head(runner_->placement().shape().rank_of_stage.back());
  ABSL_ASSIGN_OR_RETURN(comm::Future shared, shards().mesh().pipeline->Broadcast(
                                                 *stream_, last_logits_, head, "logits"));
  ABSL_RETURN_IF_ERROR(shared.Wait(*stream_));
  return last_logits_;
}

}  // namespace shard8::models
