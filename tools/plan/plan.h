#ifndef SHARD8_TOOLS_PLAN_PLAN_H_
#define SHARD8_TOOLS_PLAN_PLAN_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "fsdp/plan.h"
#include "tools/train/options.h"

namespace shard8::plan {

struct RunPlan {
  int64_t parameters = 0;
  fsdp::Plan rank;  // With the model's activations and workspace.

  int64_t memory_bytes() const;
  int64_t wire_bytes() const { return rank.gather_bytes + rank.reduce_bytes + rank.replica_bytes; }
};

// What one rank of the training binary would take with these options. It reads only a config.
absl::StatusOr<RunPlan> PlanRun(const train::Options& options);

std::string AsTable(const RunPlan& plan);
std::string AsJson(const RunPlan& plan);

}  // namespace shard8::plan

#endif  // SHARD8_TOOLS_PLAN_PLAN_H_
