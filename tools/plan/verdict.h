// Whether a run fits in a device's memory, and what would make it fit.

#ifndef SHARD8_TOOLS_PLAN_VERDICT_H_
#define SHARD8_TOOLS_PLAN_VERDICT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"
#include "tools/train/step/run_plan.h"

namespace shard8::plan {

// A run with some flags changed.
struct Candidate {
  std::vector<std::string> flags;  // As in "--recompute".
  train::RunPlan plan;
  int64_t needed_bytes = 0;  // Of the device, with `train::ReservedBytes`.
};

struct Verdict {
  bool fits() const { return given.needed_bytes <= device_bytes; }

  bool on_gpu = false;
  int64_t device_bytes = 0;
  int64_t reserved_bytes = 0;
  Candidate given;
  // If it does not fit: runs that do, the least costly first. None has a change that it could
  // spare.
  std::vector<Candidate> alternatives;
};

absl::StatusOr<Verdict> Judge(const train::Options& options, int64_t device_bytes, bool on_mpi);

// Reads a size such as "80GiB" or "24 GB".
absl::StatusOr<int64_t> ParseSize(std::string_view text);

// Both include the plan.
std::string AsText(const Verdict& verdict);
nlohmann::ordered_json AsJson(const Verdict& verdict);

}  // namespace shard8::plan

#endif  // SHARD8_TOOLS_PLAN_VERDICT_H_
