#include "models/llama.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "models/linear.h"

namespace shard8::models {
namespace {

// The comparison's input spans several of cuDNN's tiles, and ends inside one.
constexpr int64_t kComparedSequences = 2;
constexpr int64_t kComparedLength = 328;

absl::Status PrepareCudnn(const LlamaSpec& spec, Stream& stream, FusedAttention& attention) {
  const LlamaOptions& options = spec.options;
  std::set<bool> layouts;
  for (const fsdp::UnitSpec& block : absl::MakeSpan(spec.units).subspan(1, spec.units.size() - 2)) {
    layouts.insert(CanJoin(block, kQkvLayers));
  }
  const AttentionShape shape =
      AttentionShapeOf(spec.config, options.max_sequences, options.max_length);
  int64_t workspace = 0;
  for (const bool joined : layouts) {
    ABSL_ASSIGN_OR_RETURN(const int64_t bytes, attention.Prepare(shape, joined));
    workspace = std::max(workspace, bytes);
    if (options.attention == AttentionChoice::kCudnn) continue;
    const AttentionShape small =
        AttentionShapeOf(spec.config, std::min(options.max_sequences, kComparedSequences),
                         std::min(options.max_length, kComparedLength));
    ABSL_RETURN_IF_ERROR(attention.CompareWithTiles(stream, small, joined));
  }
  // It may be more than the planner counts, and must not fail in the first backward pass.
  return stream.Scratch(DType::kU8, workspace).status();
}

// Collective. Returns null for the tiles, with the reason in `note` if that was not the wish.
absl::StatusOr<std::unique_ptr<FusedAttention>> ChooseAttention(const LlamaSpec& spec,
                                                                comm::Communicator& world,
                                                                Stream& stream, absl::Status usable,
                                                                std::string& note) {
  if (!WantsCudnn(spec.options, ActivationTypeOf(spec.units), stream.device().kind())) {
    return nullptr;
  }
  auto attention = std::make_unique<FusedAttention>(stream.device(), spec.options.deterministic);
  if (usable.ok()) usable = PrepareCudnn(spec, stream, *attention);
  usable.Update(world.CheckAgreement({{"whether cuDNN works", usable.ok() ? "yes" : "no"}}));
  if (usable.ok()) return attention;
  ABSL_RETURN_IF_ERROR(world.status());
  if (spec.options.attention == AttentionChoice::kCudnn) return usable;
  note = usable.message();
  return nullptr;
}

}  // namespace

LlamaSpec WithTiles(LlamaSpec spec) {
  spec.options.attention = AttentionChoice::kTiled;
  return spec;
}

absl::Status CheckBatchSize(const LlamaConfig& config, const LlamaOptions& options) {
  if (!config.windowed_layers.empty() && options.max_length > config.sliding_window) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the model's sliding_window of %d would act on sequences of %d tokens, and is not "
        "supported; lower --seq_len to %d",
        config.sliding_window, options.max_length, config.sliding_window));
  }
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
                                                     Stream& stream, const fsdp::Options& sharding,
                                                     const absl::Status& cudnn_usable) {
  // First, so that the comparison's buffers are gone before the model's come.
  std::string note;
  comm::Communicator* world = mesh.world ? mesh.world : mesh.data ? mesh.data : mesh.shard;
  ABSL_ASSIGN_OR_RETURN(auto attention, ChooseAttention(spec, *world, stream, cudnn_usable, note));
  std::unique_ptr<fsdp::ShardManager> shards;
  std::unique_ptr<pipeline::Runner> runner;
  if (spec.pipeline.has_value()) {
    ABSL_ASSIGN_OR_RETURN(runner, pipeline::Runner::Create(mesh, spec.pipeline->schedule,
                                                           spec.pipeline->stages, sharding));
  } else {
    ABSL_ASSIGN_OR_RETURN(shards, fsdp::ShardManager::Create(mesh, spec.units, sharding));
  }
  Device& device = stream.device();
  std::unique_ptr<Llama> llama(new Llama(attention ? spec : WithTiles(spec),
                                         runner ? &runner->placement() : nullptr, &device,
                                         device.kind()));
  llama->stream_ = &stream;
  llama->space_.fused_attention = std::move(attention);
  llama->attention_note_ = std::move(note);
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

absl::StatusOr<View> Llama::Forward(const Batch& batch, View loss) {
  ABSL_RETURN_IF_ERROR(Check(batch));
  View logits;
  const auto forward = [&](int stage, View input, View output) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(logits,
                          stages_[stage]->Evaluate(shards(), *stream_, batch, loss, input, output));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(runner_ ? runner_->Evaluate(*stream_, forward) : forward(0, {}, {}));
  return logits;
}

absl::Status Llama::Evaluate(const Batch& batch, View loss) {
  return Forward(batch, loss).status();
}

absl::StatusOr<View> Llama::LastLogits(const Batch& batch) {
  ABSL_ASSIGN_OR_RETURN(const View logits,
                        Forward({.tokens = batch.tokens, .length = batch.length}, {}));
  if (runner_ == nullptr) return logits;
  ABSL_RETURN_IF_ERROR(stream_->Copy(logits, last_logits_.First(logits.count)));
  const comm::Rank head(runner_->placement().shape().rank_of_stage.back());
  ABSL_ASSIGN_OR_RETURN(comm::Future shared, shards().mesh().pipeline->Broadcast(
                                                 *stream_, last_logits_, head, "logits"));
  ABSL_RETURN_IF_ERROR(shared.Wait(*stream_));
  return last_logits_;
}

}  // namespace shard8::models
