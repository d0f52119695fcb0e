#ifndef SHARD8_TOOLS_TRAIN_CHECKPOINTS_H_
#define SHARD8_TOOLS_TRAIN_CHECKPOINTS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "tools/train/job.h"
#include "tools/train/rank_trainer.h"
#include "tools/train/run_folder.h"

namespace shard8::train {

struct Resumption {
  int64_t step = 0;                // The last one that is done.
  std::vector<std::string> notes;  // For the user.
};

// Not thread-safe. The job, the communicator and the trainer must outlive it. Calls are collective,
// but for `Flags`.
//
// When one rank of a run saves, and what it makes of a checkpoint that it resumes from.
class Checkpoints {
 public:
  static absl::StatusOr<std::unique_ptr<Checkpoints>> Create(const Job& job,
                                                             comm::Communicator& ranks,
                                                             RankTrainer& trainer,
                                                             const std::filesystem::path& out);

  // Loads the newest sound checkpoint, if there is one. It changes no file.
  absl::StatusOr<Resumption> Resume();

  // This rank's, for the end of a step.
  StepFlags Flags() const;

  // Once a step's lines are in `folder`, which only rank 0 has. Returns whether the run was asked
  // to stop early; it has then saved this step.
  absl::StatusOr<bool> AfterStep(const StepMetrics& metrics, const RunFolder* folder);

 private:
  Checkpoints(const Job& job, RankTrainer& trainer, std::filesystem::path folder)
      : job_(job), trainer_(trainer), folder_(std::move(folder)) {}

  const Job& job_;
  RankTrainer& trainer_;
  const std::filesystem::path folder_;
  std::unique_ptr<fsdp::Checkpointer> checkpointer_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_CHECKPOINTS_H_
