#ifndef SHARD8_PIPELINE_RUNNER_H_
#define SHARD8_PIPELINE_RUNNER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/mesh.h"
#include "fsdp/shard_manager.h"
#include "pipeline/placement.h"
#include "pipeline/schedule.h"
#include "pipeline/stage.h"

namespace shard8::pipeline {

class TensorCounts;

// Not thread-safe. The mesh's communicators must outlive it. Calls are collective over the world.
//
// Runs one rank's part of a schedule: it calls the stages, moves what passes between them, and
// gathers and reduces their units. All its memory is allocated by `Create`.
class Runner {
 public:
  // `mesh` has a pipeline with a rank for each of the schedule's. See `Placement::Create`.
  static absl::StatusOr<std::unique_ptr<Runner>> Create(const comm::Mesh& mesh,
                                                        const Schedule& schedule,
                                                        absl::Span<const StageSpec> stages,
                                                        const fsdp::Options& options = {});
  static absl::StatusOr<std::unique_ptr<Runner>> Create(const comm::Mesh& mesh,
                                                        const CheckedSchedule& schedule,
                                                        absl::Span<const StageSpec> stages,
                                                        const fsdp::Options& options = {});

  const Placement& placement() const { return placement_; }

  // Holds the units of this rank's stages. Begin steps, optimize and save with it as usual.
  fsdp::ShardManager& shards() const { return *shards_; }

  // Runs all microbatches of a step, which is then ready for `Finish`. The step has a round for
  // each of the schedule's microbatches; ranks with no microbatch in the last one skip it, or see
  // `Work::idle`. `stages` has one for each of the placement's. An error aborts the communicators.
  absl::Status Run(fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages);

  // The same with tensors whose sizes vary, of which only the elements in use travel. `count` says
  // how many elements a stage's output has, by its index in `StageSpec::outputs`: from 0 to its
  // `max_count`. It is called first, for every stage but the last and each of this rank's
  // microbatches, and must answer alike on all ranks of a pipeline.
  //
  // Answers that differ are an error. NCCL does not compare transfers, so there the error may come
  // only from `Finish` or at the deadline, unless `comm::Options::check_collectives` is set.
  absl::Status RunSized(
      fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages,
      absl::FunctionRef<int64_t(int stage, int tensor, fsdp::MicrobatchId microbatch)> count);

  // Passes one batch through all stages, outside a step. `forward` is called for this rank's, by
  // their index in the placement, and opens its passes with `ShardManager::Evaluate`.
  absl::Status Evaluate(
      Stream& stream, absl::FunctionRef<absl::Status(int index, View input, View output)> forward);

  // The same with all of a stage's tensors, as in `Work`, and with counts as in `RunSized`.
  using ForwardTensors = absl::FunctionRef<absl::Status(int index, absl::Span<const View> inputs,
                                                        absl::Span<const View> outputs)>;
  absl::Status EvaluateSized(Stream& stream,
                             absl::FunctionRef<int64_t(int stage, int tensor)> count,
                             ForwardTensors forward);

 private:
  using Task = Placement::Task;

  struct TransferTensor {
    Buffer memory;  // Empty for a gradient that does not exist.
    std::string label;
  };

  struct TransferBuffer {
    std::vector<TransferTensor> tensors;
    comm::Future transfer;
  };

  Runner(const comm::Mesh& mesh, Placement placement);

  absl::Status Allocate();
  absl::Status RunTasks(fsdp::Step& step, Stream& stream, absl::Span<Stage* const> stages,
                        const TensorCounts& counts);
  absl::Status RunForwards(Stream& stream, const TensorCounts& counts, ForwardTensors forward);
  absl::Status Execute(const Task& task, fsdp::Step& step, Stream& stream, Stage& stage,
                       const TensorCounts& counts);
  absl::Status ForUnits(const Task& task, fsdp::Step& step);
  // The parts of a buffer that are in use in a round.
  std::vector<View> ViewsOf(int index, const TensorCounts& counts, int round) const;
  absl::Status Transfer(int index, absl::Span<const View> views, comm::Message::Direction direction,
                        int other_stage, std::optional<int> microbatch, Stream& stream);
  // Orders `stream` after the buffer's transfer.
  absl::Status Claim(int index, Stream& stream);
  // Waits for the sends, or on an error gives them up.
  absl::Status Conclude(absl::Status status, Stream& stream);

  const comm::Mesh mesh_;
  const Placement placement_;
  const bool needs_idle_stages_;  // Whether stages issue collectives with those of other pipelines.
  std::vector<std::unique_ptr<comm::Communicator>> holders_;
  std::unique_ptr<fsdp::ShardManager> shards_;
  std::unique_ptr<Stream> transfers_;
  std::unique_ptr<Event> ready_;
  std::vector<TransferBuffer> buffers_;
};

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_RUNNER_H_
