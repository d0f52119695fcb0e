#ifndef SHARD8_MODELS_LLAMA_H_
#define SHARD8_MODELS_LLAMA_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/stage.h"
#include "pipeline/runner.h"

namespace shard8::models {

struct LlamaPipeline {
  pipeline::CheckedSchedule schedule;
  std::vector<pipeline::StageSpec> stages;  // From `LlamaStages`.
};

// The whole model, the same on all ranks.
struct LlamaSpec {
  LlamaConfig config;
  std::vector<fsdp::UnitSpec> units;  // From `LlamaUnits`.
  LlamaOptions options;
  std::optional<LlamaPipeline> pipeline;
};

LlamaSpec WithTiles(LlamaSpec spec);

// Says whether the options' batch is too large, or its sequences too long for the model.
absl::Status CheckBatchSize(const LlamaConfig& config, const LlamaOptions& options);

// Not thread-safe. The mesh and the stream must outlive it. Calls are collective, and every
// pipeline rank passes the same batches.
//
// One rank's part of a Llama or one of its relatives: its shards, its stages and their activations.
class Llama {
 public:
  // An error in `cudnn_usable`, on any rank, counts as a refusal of cuDNN's.
  static absl::StatusOr<std::unique_ptr<Llama>> Create(
      const LlamaSpec& spec, const comm::Mesh& mesh, Stream& stream, const fsdp::Options& sharding,
      const absl::Status& cudnn_usable = absl::OkStatus());
  // Counts what it takes beside the shard manager and the runner. `placement` is a pipeline rank's.
  static BufferArena Plan(const LlamaSpec& spec, const pipeline::Placement* placement,
                          DeviceKind kind);

  fsdp::ShardManager& shards() const { return runner_ ? runner_->shards() : *shards_; }

  bool uses_cudnn() const { return space_.fused_attention != nullptr; }
  // Why `AttentionChoice::kAuto` fell back to the tiles, or empty.
  const std::string& attention_note() const { return attention_note_; }

  // Runs a step's microbatches; `batches` has one for each of the step's local ones. The rank with
  // the head adds the loss of microbatch k to float k of `losses`.
  absl::Status Train(fsdp::Step& step, absl::Span<const Batch> batches, View losses);
  // The same for one batch and one float. It affects no training.
  absl::Status Evaluate(const Batch& batch, View loss);
  // The logits after the batch's last token, on every rank, in the type of the activations and
  // until the next call. It needs no targets.
  absl::StatusOr<View> LastLogits(const Batch& batch);

 private:
  Llama(const LlamaSpec& spec, const pipeline::Placement* placement, Device* device,
        DeviceKind kind);

  absl::Status Check(const Batch& batch) const;
  // Returns what `Stage::Evaluate` does for this rank's last stage.
  absl::StatusOr<View> Forward(const Batch& batch, View loss);

  Stream* stream_ = nullptr;
  std::unique_ptr<fsdp::ShardManager> shards_;  // Without a pipeline.
  std::unique_ptr<pipeline::Runner> runner_;    // With one.
  Workspace space_;
  std::string attention_note_;
  View last_logits_;
  StepData data_;
  std::vector<std::unique_ptr<Stage>> stages_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_H_
