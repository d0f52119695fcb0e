#ifndef SHARD8_TOOLS_TRAIN_LOOP_CHECKPOINTS_H_
#define SHARD8_TOOLS_TRAIN_LOOP_CHECKPOINTS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "nlohmann/json.hpp"
#include "tools/train/job/job.h"
#include "tools/train/loop/health.h"
#include "tools/train/output/run_folder.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::train {

struct Resumption {
  int64_t step = 0;                // The last one that is done.
  nlohmann::json record;           // The run.json of those steps, if it is known.
  std::vector<std::string> notes;  // For the user.
};

struct FallBack {
  std::string advice;
  // Whether the advice names a checkpoint of step 0, which the caller must now save.
  bool needs_initial_state = false;
};

// Whether a save failed for weights that are not finite. All ranks then have this error.
bool RefusesWeights(const absl::Status& status);

// Not thread-safe. What it is given must outlive it. Calls that return a status are collective.
//
// When one rank of a run saves, and what it makes of a checkpoint that it resumes from.
//
// It saves only if a step since the newest checkpoint was sound. So of the newest two, training
// has gone on from the older one.
class Checkpoints {
 public:
  using Say = std::function<void(std::string_view)>;

  // `say` gets a line for each checkpoint that becomes complete.
  static absl::StatusOr<std::unique_ptr<Checkpoints>> Create(const Job& job,
                                                             comm::Communicator& ranks,
                                                             RankTrainer& trainer, Health& health,
                                                             const std::filesystem::path& out,
                                                             Say say);

  // Loads the newest checkpoint that is not damaged, if there is one. It changes no file.
  absl::StatusOr<Resumption> Resume();

  // For a run that does not train: loads the checkpoint that the options name, and returns its
  // step.
  absl::StatusOr<int64_t> LoadChosen();

  // Rank 0 gives the text of run.json, for the checkpoints to carry.
  void SetRecord(std::string record) { record_ = std::move(record); }
  const std::string& record() const { return record_; }

  // This rank's, for the end of a step.
  StepFlags Flags() const;

  // Once a step's lines are in `folder`, which only rank 0 has. Returns whether the run should stop
  // early.
  absl::StatusOr<bool> AfterStep(const StepMetrics& metrics, const RunFolder* folder);

  // The step of the newest checkpoint, complete or being written, or 0.
  int64_t newest() const { return newest_; }

  absl::Status Save(int64_t step, const RunFolder* folder, bool in_background);

  // For a run that has diverged. Renames the newest checkpoint if no sound step followed it, so
  // that `--resume` finds one from which training goes on.
  absl::StatusOr<FallBack> ChooseFallBack();

 private:
  Checkpoints(const Job& job, comm::Communicator& ranks, RankTrainer& trainer, Health& health,
              std::filesystem::path folder, Say say)
      : job_(job),
        ranks_(ranks),
        trainer_(trainer),
        health_(health),
        folder_(std::move(folder)),
        say_(std::move(say)) {}

  std::string NameOf(int64_t step) const;
  // Checks that what has been loaded is of this model, and returns the run's state in it.
  absl::StatusOr<nlohmann::json> Accept(const fsdp::Progress& progress);
  absl::Status SeekInData(const nlohmann::json& state, int64_t step);
  // Passes on the result of a call that may have completed a checkpoint.
  absl::Status Announce(absl::Status completed);

  const Job& job_;
  comm::Communicator& ranks_;
  RankTrainer& trainer_;
  Health& health_;
  const std::filesystem::path folder_;
  const Say say_;
  std::unique_ptr<fsdp::Checkpointer> checkpointer_;
  std::optional<int64_t> announced_;
  std::string record_;
  int64_t newest_ = 0;
  bool loaded_ = false;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_CHECKPOINTS_H_
