#ifndef SHARD8_FSDP_STEP_SUMMARY_H_
#define SHARD8_FSDP_STEP_SUMMARY_H_

#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/groups.h"
#include "fsdp/results.h"
#include "fsdp/shard_store.h"

namespace shard8::fsdp {

// What only this rank knows about a step.
struct LocalFindings {
  bool failed = false;
  int contributions = 0;
  std::vector<bool> used;
};

struct GlobalFindings {
  int failed_ranks = 0;
  StepResult result;
};

// The end of a step: the amax update, one all-reduce of everything that all ranks must agree on
// (and in a pipeline one more, within the stage), and the step's one host synchronisation.
class StepSummary {
 public:
  static constexpr int kMaxSums = 256;

  StepSummary(const Layout& layout, const Options& options, const Groups& groups, ShardStore& store,
              BufferArena& arena);
  absl::Status Start();

  // The pass that takes the norm first divides the gradients by `divisor`.
  absl::StatusOr<GlobalFindings> Share(Stream& stream, const LocalFindings& local, View sums,
                                       float divisor);

 private:
  struct Run {
    View gradients;
    bool counted = false;  // Whether this rank adds them to the norm.
  };

  absl::Status SumSquares(Stream& stream, float divisor);

  const Layout& layout_;
  const Groups& groups_;
  ShardStore& store_;
  const View fields_;
  const View bins_;  // For an exact norm.
  Buffer host_fields_, host_bins_;
  std::vector<Run> runs_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_STEP_SUMMARY_H_
