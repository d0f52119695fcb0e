#ifndef SHARD8_TOOLS_TRAIN_JOB_JOB_H_
#define SHARD8_TOOLS_TRAIN_JOB_JOB_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/llama.h"
#include "models/lora.h"
#include "tools/train/data/dataset.h"
#include "tools/train/job/fp8_config.h"
#include "tools/train/options/options.h"

namespace shard8::train {

struct Model : models::LlamaSpec {
  // With `read_weights`, those of a model folder replace the random ones.
  static absl::StatusOr<Model> Load(const Options& options, bool read_weights);

  Fp8Config fp8;
  std::optional<models::Lora> lora;
  // Under LoRA, checkpoints leave the base out. This hash of a sample of its weights stands for it.
  std::string base_hash;
};

// The checked inputs of a run, which all ranks of the process share and none changes.
struct Job {
  static absl::StatusOr<Job> Load(const Options& options);

  bool ReplaysOtherData() const {
    return data.tokens() > 0 && !options.replay.data_hash.empty() &&
           options.replay.data_hash != data.Hash();
  }

  // What the run evaluates on.
  const Dataset& held_out() const { return val_data ? *val_data : data; }
  // What the closing sample is in the style of.
  const Dataset& sampled() const { return Trains(options) ? data : held_out(); }

  Options options;  // `threads` is set, and `steps` follows any `epochs`.
  Model model;
  Dataset data;  // Empty if the run neither trains nor evaluates on it.
  std::optional<Dataset> val_data;
  std::vector<uint32_t> prompt;  // The tokens of --prompt.
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_JOB_H_
