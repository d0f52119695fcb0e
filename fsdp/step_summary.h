#ifndef SHARD8_FSDP_STEP_SUMMARY_H_
#define SHARD8_FSDP_STEP_SUMMARY_H_

#include <vector>

#include "absl/status/statusor.h"
#include "comm/mesh.h"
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

  static absl::StatusOr<StepSummary> Create(const comm::Mesh& mesh, const Layout& layout,
                                            const ShardStore& store, const Options& options);

  absl::StatusOr<GlobalFindings> Share(Stream& stream, const comm::Mesh& mesh,
                                       const Options& options, ShardStore& store,
                                       const LocalFindings& local, View sums);

 private:
  absl::Status SumSquares(Stream& stream, const comm::Mesh& mesh, const ShardStore& store,
                          float* sums);

  // The gradients that count in the norm here. Each has a sum of its own.
  std::vector<View> counted_;
  Buffer bins_, host_bins_;  // For an exact norm.
  Buffer on_device_;
  Buffer on_host_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_STEP_SUMMARY_H_
