#ifndef SHARD8_FSDP_PLAN_H_
#define SHARD8_FSDP_PLAN_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device/memory.h"
#include "fsdp/options.h"
#include "fsdp/spec.h"

namespace shard8::fsdp {

struct PlanShape {
  int shards = 1;
  int replicas = 1;
  int global_microbatches = 1;
  int pipeline_ranks = 1;
  bool mpi = false;  // Whether the ranks are CPUs that communicate through MPI.
  std::vector<int> muon_groups =
      {};  // For `Muon`, its `matrix_groups`. Without any, AdamW is planned.
  // The mesh has this many ranks for each shard of each replica, which expert groups then regroup
  // as in `comm::MeshShape`.
  int tensor_ranks = 1;
  std::optional<int> expert_ranks = {};
  int expert_rank = 0;  // Of the rank to plan for.
};

// For one rank.
struct Plan {
  // Indexed by `Purpose`: to the byte, what the manager, its communicators and the optimizer
  // allocate on the device. It leaves out what the streams of your passes take for kernels, and
  // what a `reduce_hook` takes.
  std::array<int64_t, kPurposeCount> memory_bytes = {};
  // Sent in one step whose units run in their order, as a ring would send them. Later steps gather
  // less if frozen weights stay gathered. Gathers are counted at each weight's widest recipe phase.
  // What a tensor group sums is left out.
  int64_t gather_bytes = 0;
  int64_t reduce_bytes = 0;  // With any FP8 statistics.
  int64_t replica_bytes = 0;
  // What Muon sends to and from the owners of its matrices in a step, as a mean over the ranks.
  int64_t optimizer_bytes = 0;
  // Indexed by `Purpose`: what `Offload::kOptimizer` keeps in pinned host memory.
  std::array<int64_t, kPurposeCount> host_memory_bytes = {};
};

// Thread-safe. Needs no device and no communicator, so it answers for any number of ranks.
absl::StatusOr<Plan> PlanShards(absl::Span<const UnitSpec> units, const PlanShape& shape,
                                const Options& options = {});

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_PLAN_H_
