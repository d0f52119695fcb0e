#ifndef SHARD8_TOOLS_TRAIN_OPTIONS_H_
#define SHARD8_TOOLS_TRAIN_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/types.h"
#include "fp8/recipe.h"
#include "models/llama.h"

namespace shard8::train {

inline constexpr int kMaxRanks = 1 << 20;

// By name, as they would be typed.
using FlagValues = std::map<std::string, std::string>;

// What `--config` takes from a run.json beside flags. A text is empty where a flag overrides it.
struct Replay {
  std::string fp8;    // The recipe as JSON, in place of the file that `fp8_config` names.
  std::string model;  // The config that `model` must still have, as JSON.
  std::string data_hash;
  std::string val_data_hash;
  bool may_hide_phases = false;      // The run was resumed by a shard8 that recorded none.
  std::optional<int64_t> last_step;  // Where this phase ends, if another follows.
};

// One field for each flag of the training binary, which docs/training.md describes.
struct Options {
  std::string model = "tiny";
  std::string data;
  std::string val_data;
  std::string out;
  std::string device = "cpu";
  int ranks = 2;
  std::optional<int> threads;
  int64_t steps = 300;
  int64_t seq_len = 128;
  int64_t microbatch_size = 8;
  int64_t global_batch = 16;
  double lr = 1e-3;
  std::string lr_schedule = "constant";
  int64_t warmup_steps = 0;
  double weight_decay = 0.1;
  double clip_norm = 1;
  uint64_t seed = 0;
  bool shuffle = true;
  std::string precision = "fp8";
  std::optional<std::string> fp8_recipe;  // These three win over `fp8_config`, but not its rules.
  std::optional<int> fp8_history;
  std::optional<int> fp8_margin;
  std::string fp8_config;
  bool fp8_stats = false;
  int replicas = 1;
  bool reshard_after_forward = true;
  bool recompute = false;
  std::string freeze;
  bool reproducible = false;
  int pipeline_ranks = 1;
  std::string schedule;
  int64_t checkpoint_every = 0;
  bool resume = false;
  bool export_model = false;  // --export
  absl::Duration timeout = comm::Options().timeout;
  bool check_collectives = false;
  bool trace = false;
  bool allow_high_loss = false;

  FlagValues given;  // The flags on the command line.
  Replay replay;
  // What to train on when `data` is empty.
  std::string_view default_text;
  // Optional: takes over from `delayed` in every layer that would use it.
  std::shared_ptr<const fp8::CustomRecipe> custom_recipe;
  // Optional: where to look for a launcher's variables, in place of this process's environment.
  std::optional<std::map<std::string, std::string>> environment;
  // Optional: called on another thread if a rank is still busy 5 seconds after a failure, as one
  // that hangs in a GPU's driver is. Only ending the process helps then.
  std::function<void(const absl::Status&)> give_up;
  // Optional: each rank's thread calls it once the model is built, and then in every step. After a
  // step in which it is true on any rank, the run saves a checkpoint and ends.
  std::function<bool()> should_stop;
};

// Names the first flag whose value is not allowed, if any.
absl::Status CheckOptions(const Options& options);

inline bool IsPipelined(const Options& options) {
  return options.pipeline_ranks > 1 || !options.schedule.empty();
}

inline std::string ScheduleOf(const Options& options) {
  return options.schedule.empty() ? "1f1b" : options.schedule;
}

// These need options that have passed the check.
comm::Options CommOptionsOf(const Options& options);
// How many ranks, or pipelines of them, train on different data.
int DataRanksOf(const Options& options);
// The microbatches of a step, and the most that one of those gets.
int64_t MicrobatchesOf(const Options& options);
int64_t RoundsOf(const Options& options);
// A note for the user if some of them idle in a step, or else empty.
std::string DescribeIdleRanks(const Options& options);
int ThreadsOf(const Options& options);
fsdp::Options ShardOptionsOf(const Options& options);
models::LlamaOptions LlamaOptionsOf(const Options& options);
models::Precision PrecisionOf(const Options& options);
// `step` counts from 0.
double LearningRate(const Options& options, int64_t step);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OPTIONS_H_
