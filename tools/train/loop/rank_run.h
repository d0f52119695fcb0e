#ifndef SHARD8_TOOLS_TRAIN_LOOP_RANK_RUN_H_
#define SHARD8_TOOLS_TRAIN_LOOP_RANK_RUN_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "tools/train/job/job.h"
#include "tools/train/launch/local_ranks.h"
#include "tools/train/loop/checkpoints.h"
#include "tools/train/loop/exporter.h"
#include "tools/train/loop/health.h"
#include "tools/train/output/console.h"
#include "tools/train/output/failure_watch.h"
#include "tools/train/output/run_folder.h"
#include "tools/train/output/trace_file.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::train {

// Not thread-safe. What it is given must outlive it.
//
// One rank's part in a run. Only rank 0 holds the folder, and prints all but the FP8 warnings of
// other pipeline stages.
class RankRun {
 public:
  RankRun(const Job& job, comm::Communicator& ranks, Console& console);

  // Collective, once. Only processes can differ in their `facts`.
  absl::Status Run(absl::Span<const comm::Fact> facts, const LocalRanks& local);

  // Whether `Options::should_stop` ended the run, which is no failure.
  bool stopped() const { return stopped_; }

 private:
  absl::Status SetUp(absl::Span<const comm::Fact> facts, const LocalRanks& local);
  absl::Status OpenFolder(std::string_view placement);
  absl::Status BeginOutput(const Resumption& resumption, std::string_view placement);
  absl::Status SetAsideEarlierRun();
  absl::Status OpenCheckpoints();
  void DescribeRun(std::string_view placement);
  // All of a run that does not train.
  absl::Status Inspect(std::string_view placement);
  absl::Status Train();
  absl::Status WriteStep(const StepMetrics& metrics);
  absl::Status ValidateWithoutTraining();
  absl::Status CheckFinalModel();
  absl::Status Finish();
  absl::Status Export(const std::filesystem::path& folder);
  absl::Status ShowSample();
  absl::Status SaveInitialState();
  // Collective. The error that ends a run which has diverged, with advice.
  absl::Status Diverged(std::string_view sign);
  void Say(std::string_view text);

  const Job& job_;
  const Options& options_;
  comm::Communicator& ranks_;
  Console& console_;
  FailureWatch watch_;  // First, since destroying the others can hang on a GPU.
  std::filesystem::path path_;
  std::unique_ptr<RunFolder> folder_;
  std::optional<Exporter> exporter_;
  std::unique_ptr<TraceFile> trace_;
  std::unique_ptr<RankTrainer> trainer_;
  std::unique_ptr<Checkpoints> checkpoints_;
  Health health_;
  int64_t steps_done_ = 0;
  bool stopped_ = false;
  bool diverged_ = false;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_RANK_RUN_H_
