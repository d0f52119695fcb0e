#ifndef SHARD8_TOOLS_TRAIN_STEP_RUN_PLAN_H_
#define SHARD8_TOOLS_TRAIN_STEP_RUN_PLAN_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "fsdp/plan.h"
#include "nlohmann/json.hpp"
#include "tools/train/job/job.h"
#include "tools/train/options/options.h"

namespace shard8::train {

struct RunPlan {
  int64_t parameters = 0;
  fsdp::Plan rank;               // With the model's activations and workspace.
  int64_t stage_bytes = 0;       // What it sends to other pipeline ranks.
  std::string note;              // For the user, or empty.
  int64_t checkpoint_bytes = 0;  // The copy in host memory that a checkpoint is written from.

  int64_t memory_bytes() const;
  int64_t host_memory_bytes() const;
  int64_t wire_bytes() const {
    return rank.gather_bytes + rank.reduce_bytes + rank.replica_bytes + rank.optimizer_bytes +
           stage_bytes;
  }
};

// What a rank needs of the memory that it computes in. A CPU's is the host's too.
inline int64_t NeededBytes(const Options& options, const RunPlan& plan) {
  return plan.memory_bytes() + (options.device == "cpu" ? plan.host_memory_bytes() : 0);
}

// An allowance, and not a measurement, for what the driver, CUDA's libraries and NCCL take of a
// GPU.
int64_t ReservedBytes(const RankOptions& options);

// The peak that one rank of the training binary would reach with these options. In a pipeline it is
// the rank that needs the most memory, with the host memory of the rank that needs the most of
// that. It reads no weights and no data.
absl::StatusOr<RunPlan> PlanRun(const Options& options, bool on_mpi = false);

// Refuses, with the plan's figures, a job whose plan is above what a rank has. It allocates no
// device memory. `job.options.ranks` counts all ranks, in every process.
absl::Status CheckMemory(const Job& job, int64_t bytes_available_per_rank, bool on_mpi = false);

// The same for the host memory of a job on GPUs that offloads.
absl::Status CheckHostMemory(const Job& job, int64_t bytes_available_per_rank);

// Whether a job that `CheckMemory` refuses would fit if `--attention=auto` took the tiles.
bool FitsWithTiles(const Job& job, int64_t bytes_available_per_rank);

// As in "444.5 MiB" or "28.37 GiB".
std::string SizeText(int64_t bytes);
std::string AsTable(const RunPlan& plan);
nlohmann::ordered_json AsJson(const RunPlan& plan);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_STEP_RUN_PLAN_H_
