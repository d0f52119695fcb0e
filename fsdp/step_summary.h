#ifndef SHARD8_FSDP_STEP_SUMMARY_H_
#define SHARD8_FSDP_STEP_SUMMARY_H_

#include <optional>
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
  std::optional<float> divisor;  // The sum of its terms, if any rank added one.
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

  void Begin(float divisor);
  absl::Status AddToDivisor(float term);
  absl::Status AddToDivisor(Stream& stream, View term);

  // The pass that takes the norm first divides the gradients by their late divisor.
  absl::StatusOr<GlobalFindings> Share(Stream& stream, const LocalFindings& local, View sums,
                                       const LateDivisors& divisors);

 private:
  struct Run {
    View gradients;
    Sharding sharding = kDense;
    std::optional<int> field;  // Where this rank adds their squares, if it does.
  };

  absl::Status WriteLocalFields(Stream& stream, const LocalFindings& local, View sums);
  absl::Status Upload(Stream& stream, int64_t first, int64_t end);
  absl::Status SumSquares(Stream& stream, const LateDivisors& divisors);

  const Layout& layout_;
  const Options& options_;
  const Groups& groups_;
  ShardStore& store_;
  const View fields_;
  const View bins_;          // For an exact norm.
  float divisor_ = 1;        // Until any terms replace it.
  const View device_terms_;  // Their sum.
  bool has_device_terms_ = false;
  Fence terms_;
  std::optional<double> host_terms_;
  Buffer host_fields_, host_bins_;
  std::vector<Run> runs_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_STEP_SUMMARY_H_
