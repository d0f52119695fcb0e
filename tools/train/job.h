#ifndef SHARD8_TOOLS_TRAIN_JOB_H_
#define SHARD8_TOOLS_TRAIN_JOB_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/spec.h"
#include "models/llama_config.h"
#include "pipeline/schedule.h"
#include "pipeline/stage.h"
#include "tools/train/dataset.h"
#include "tools/train/fp8_config.h"
#include "tools/train/options.h"

namespace shard8::train {

struct Pipeline {
  pipeline::Schedule schedule;
  std::vector<pipeline::StageSpec> stages;
};

struct Model {
  // With `read_weights`, those of a model folder replace the random ones.
  static absl::StatusOr<Model> Load(const Options& options, bool read_weights);

  models::LlamaConfig config;
  std::vector<fsdp::UnitSpec> units;
  Fp8Config fp8;
  std::optional<Pipeline> pipeline;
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

#endif  // SHARD8_TOOLS_TRAIN_JOB_H_
