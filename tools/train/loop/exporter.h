#ifndef SHARD8_TOOLS_TRAIN_LOOP_EXPORTER_H_
#define SHARD8_TOOLS_TRAIN_LOOP_EXPORTER_H_

#include <filesystem>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "models/hugging_face/model_files.h"
#include "tools/train/job/job.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::train {

// One rank's part in --export. The job must outlive it.
class Exporter {
 public:
  // Reads the files that go beside the weights, so that a run learns of errors before it trains.
  static absl::StatusOr<Exporter> Create(const Job& job, bool is_first_rank);

  // Collective. Writes model/, and under LoRA adapter/, in `folder`, and says so.
  absl::Status Write(RankTrainer& trainer, const std::filesystem::path& folder,
                     absl::FunctionRef<void(std::string_view)> say) const;

 private:
  explicit Exporter(const Job& job) : job_(&job) {}

  const Job* job_;
  models::ModelFiles files_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_EXPORTER_H_
