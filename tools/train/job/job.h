#ifndef SHARD8_TOOLS_TRAIN_JOB_JOB_H_
#define SHARD8_TOOLS_TRAIN_JOB_JOB_H_

#include <optional>

#include "absl/status/statusor.h"
#include "models/llama.h"
#include "tools/train/data/dataset.h"
#include "tools/train/job/fp8_config.h"
#include "tools/train/options/options.h"

namespace shard8::train {

struct Model : models::LlamaSpec {
  // With `read_weights`, those of a model folder replace the random ones.
  static absl::StatusOr<Model> Load(const Options& options, bool read_weights);

  Fp8Config fp8;
};

// The checked inputs of a run, which all ranks of the process share and none changes.
struct Job {
  static absl::StatusOr<Job> Load(const Options& options);

  bool ReplaysOtherData() const {
    return !options.replay.data_hash.empty() && options.replay.data_hash != data.Hash();
  }

  Options options;  // `threads` is set.
  Model model;
  Dataset data;
  std::optional<Dataset> val_data;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_JOB_H_
