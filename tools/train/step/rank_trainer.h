#ifndef SHARD8_TOOLS_TRAIN_STEP_RANK_TRAINER_H_
#define SHARD8_TOOLS_TRAIN_STEP_RANK_TRAINER_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/muon.h"
#include "fsdp/shard_manager.h"
#include "models/llama.h"
#include "tools/train/job/job.h"
#include "tools/train/output/records.h"

namespace shard8::train {

// Under --optimizer=adamw, it has no `matrix_groups`.
fsdp::MuonOptions OptimizerOf(const Options& options);

struct Evaluation {
  double loss = 0;  // The mean over the tokens that count, or 0 if there are none.
  int64_t tokens = 0;
  int64_t sequences = 0;
};

// Not thread-safe. The job, the communicator and any trace must outlive it. Calls are collective.
//
// One rank's model, shards and optimizer. A job that does not train has no optimizer and no steps.
class RankTrainer {
 public:
  static absl::StatusOr<std::unique_ptr<RankTrainer>> Create(
      const Job& job, comm::Communicator& ranks, Trace* trace = nullptr,
      const absl::Status& cudnn_usable = absl::OkStatus());

  // Its own device memory, beside the model's and the optimizer's.
  struct Buffers {
    Buffers(const BatchOptions& batch, int data_ranks, BufferArena& arena);

    View tokens, losses, flags;
  };

  const models::Llama& model() const { return *model_; }
  const fsdp::ShardManager& shards() const { return model_->shards(); }

  // For checkpoints and exports. These six are not collective.
  Stream& stream() const { return *stream_; }
  fsdp::ModelPart Part() const;
  // Where in the endless stream of sequences the step with this index starts.
  int64_t FirstSequence(int64_t index) const { return index * batch_.global_batch + shift_; }
  void Seek(int64_t index, int64_t sequence) { shift_ += sequence - FirstSequence(index); }

  // How long the run has taken, with any earlier starts.
  double elapsed_s() const;
  void SetElapsed(double seconds) { earlier_s_ += seconds - elapsed_s(); }

  // Changes to the recipes of this step, which counts from 1. `Step` does so itself.
  absl::Status UseRecipesOf(int64_t step);

  // `index` counts from 0. `flags` is asked as late in the step as possible.
  absl::StatusOr<StepMetrics> Step(
      int64_t index, absl::FunctionRef<StepFlags()> flags = [] { return StepFlags(); });

  // The same without the optimizer. It changes FP8 scales, but no weight.
  absl::StatusOr<StepMetrics> TryStep(int64_t index, absl::FunctionRef<StepFlags()> flags);

  // Rank 0 gets the step's lines of fp8.jsonl, for all stages.
  absl::StatusOr<std::string> ShareFp8Lines(const StepMetrics& metrics) const;

  // On the start of `data`, up to --eval_sequences.
  absl::StatusOr<Evaluation> Validate(const Dataset& data);
  // On the last `sequences` that the run took before this step, up to `kEvaluatedSteps` of steps.
  absl::StatusOr<Evaluation> EvaluateBefore(int64_t index, int64_t sequences);

  // The logits after the last of these tokens, which are at most `seq_len`.
  absl::StatusOr<std::vector<float>> NextLogits(absl::Span<const uint32_t> tokens);

 private:
  // Some of the endless stream of a data set's sequences.
  struct Rows {
    Rows Part(int64_t offset, int64_t size) const { return {data, first + offset, size, shuffled}; }

    const Dataset& data;
    int64_t first = 0;
    int64_t count = 0;
    bool shuffled = false;
  };

  RankTrainer(const Job& job, comm::Communicator& ranks, Trace* trace)
      : job_(job),
        data_(job.data),
        vocab_size_(job.model.config.vocab_size),
        inputs_(job.options),
        rates_(job.options),
        batch_(job.options),
        ranks_(ranks),
        trace_(trace),
        arena_(&ranks.device()),
        buffers_(batch_, ranks.size() / job.options.pipeline_ranks, arena_) {}

  absl::Status Allocate(const Job& job, const absl::Status& cudnn_usable);
  int64_t SequenceAt(const Rows& rows, int64_t index) const;
  absl::StatusOr<int64_t> CountTargets(const Rows& rows) const;
  absl::StatusOr<Evaluation> Evaluate(const Rows& rows);
  // For at most `kEvaluatedSteps` of steps.
  absl::StatusOr<double> SumOfLosses(const Rows& rows);
  // Queues the upload of some sequences to a round's place. The host must wait for the stream
  // before it uploads that round again.
  absl::StatusOr<models::Batch> Upload(int64_t round, const Rows& rows, double loss_divisor);

  // Queues the sum over the ranks, and its copy to `host_results_`. Each loss is zero on all ranks
  // but one, so the sum is exact at any rank count.
  absl::Status ShareLosses(View losses);

  const Job& job_;
  const Dataset& data_;
  const int64_t vocab_size_;
  const InputOptions& inputs_;
  const OptimizerOptions& rates_;
  const BatchOptions& batch_;
  comm::Communicator& ranks_;
  Trace* trace_;
  BufferArena arena_;
  const Buffers buffers_;
  std::optional<comm::MeshGroups> groups_;
  std::unique_ptr<Stream> stream_;
  Buffer host_tokens_, host_results_, host_flags_;
  std::unique_ptr<models::Llama> model_;
  std::unique_ptr<fsdp::Optimizer> optimizer_;
  int64_t shift_ = 0;
  int phase_ = 0;
  const std::chrono::steady_clock::time_point created_ = std::chrono::steady_clock::now();
  double earlier_s_ = 0;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_STEP_RANK_TRAINER_H_
