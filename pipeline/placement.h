#ifndef SHARD8_PIPELINE_PLACEMENT_H_
#define SHARD8_PIPELINE_PLACEMENT_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/types.h"
#include "fsdp/options.h"
#include "fsdp/plan.h"
#include "pipeline/schedule.h"
#include "pipeline/stage.h"

namespace shard8::pipeline {

struct LocalStage {
  int stage = 0;
  std::vector<fsdp::UnitId> units;  // In the rank's shard manager, in the order of the spec.
  int slots = 0;                    // The most microbatches whose activations it holds at once.
  bool splits_backward = false;     // Whether the schedule runs any of its backwards in halves.
};

// Thread-safe.
//
// What one pipeline rank holds and does. It needs no device, so it also serves to plan memory.
class Placement {
 public:
  // `stages` is the whole model. Stages before the first that trains get no backward calls.
  static absl::StatusOr<Placement> Create(const Schedule& schedule,
                                          absl::Span<const StageSpec> stages,
                                          comm::Rank pipeline_rank, fsdp::Options options = {});
  static absl::StatusOr<Placement> Create(const CheckedSchedule& schedule,
                                          absl::Span<const StageSpec> stages,
                                          comm::Rank pipeline_rank, fsdp::Options options = {});

  const Shape& shape() const { return shape_; }
  absl::Span<const LocalStage> stages() const { return stages_; }

  // For the shard manager. These are the given options, but that the schedule and the stages decide
  // when to gather and reduce. `Runner` adds `shared_units` to them.
  absl::Span<const fsdp::UnitSpec> units() const { return units_; }
  const fsdp::Options& options() const { return options_; }

  // `fsdp::PlanShards` for those, with as many gathers and reductions as the schedule causes. It
  // counts one backward pass in each microbatch for each time that a stage lists a unit.
  absl::StatusOr<fsdp::Plan> PlanShards(const fsdp::PlanShape& shape) const;

  // The memory for what passes between stages, and how much a step sends if every tensor has its
  // `max_count`.
  int64_t buffer_bytes() const;
  int64_t sent_bytes() const;

 private:
  friend class Runner;

  static constexpr int kNone = -1;

  // An action, with the indices of its stage, slot and buffers.
  struct Task {
    Action action;
    int local_stage = 0;
    int slot = 0;
    int input = kNone, output = kNone, output_gradient = kNone, input_gradient = kNone;
    bool for_backward = false;  // Of an UNSHARD, which then gathers the last unit first.
  };

  // Room for one microbatch's outputs of a stage, or for their gradients.
  struct BufferSpec {
    int stage = 0;
    bool gradients = false;

    bool Holds(const TensorSpec& tensor) const { return !gradients || tensor.has_gradient; }
  };

  absl::Status CollectUnits(absl::Span<const StageSpec> stages, int rank);
  void ChooseResidency();
  // The most untied units that are gathered at once in any one pool.
  int64_t PeakUnits(absl::Span<const Task> tasks) const;
  std::vector<Task> ReshardedBetweenActions() const;
  // By unit, in one step.
  std::vector<int64_t> CountGathers() const;
  void AssignBuffers(int first_trained);
  int64_t BytesOf(const BufferSpec& buffer, int64_t alignment) const;

  Shape shape_;
  std::vector<LocalStage> stages_;
  std::vector<fsdp::UnitSpec> units_;
  // Each unit that is on several ranks, in one order for all, and its id if this is one of them.
  std::vector<std::optional<fsdp::UnitId>> shared_;
  fsdp::Options options_;
  bool passes_gather_ = false;  // In place of UNSHARD and RESHARD actions.
  bool joins_idle_rounds_ = false;
  std::vector<Task> tasks_;
  std::vector<std::vector<TensorSpec>> outputs_;  // Of every stage but the last.
  std::vector<BufferSpec> buffers_;
};

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_PLACEMENT_H_
