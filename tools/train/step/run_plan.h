#ifndef SHARD8_TOOLS_TRAIN_STEP_RUN_PLAN_H_
#define SHARD8_TOOLS_TRAIN_STEP_RUN_PLAN_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "fsdp/plan.h"
#include "tools/train/job/job.h"
#include "tools/train/options/options.h"

namespace shard8::train {

struct RunPlan {
  int64_t parameters = 0;
  fsdp::Plan rank;          // With the model's activations and workspace.
  int64_t stage_bytes = 0;  // What it sends to other pipeline ranks.
  std::string note;         // For the user, or empty.

  int64_t memory_bytes() const;
  int64_t wire_bytes() const {
    return rank.gather_bytes + rank.reduce_bytes + rank.replica_bytes + stage_bytes;
  }
};

// The peak that one rank of the training binary would reach with these options. In a pipeline it is
// the rank that needs the most memory. It reads no weights and no data.
absl::StatusOr<RunPlan> PlanRun(const Options& options, bool on_mpi = false);

// Refuses, with the plan's figures, a job whose plan is above what a rank has. It allocates no
// device memory. `job.options.ranks` counts all ranks, in every process.
absl::Status CheckMemory(const Job& job, int64_t bytes_available_per_rank, bool on_mpi = false);

// Whether a job that `CheckMemory` refuses would fit if `--attention=auto` took the tiles.
bool FitsWithTiles(const Job& job, int64_t bytes_available_per_rank);

std::string AsTable(const RunPlan& plan);
std::string AsJson(const RunPlan& plan);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_STEP_RUN_PLAN_H_
