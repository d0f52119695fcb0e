#ifndef SHARD8_TOOLS_TRAIN_OPTIONS_OPTIONS_H_
#define SHARD8_TOOLS_TRAIN_OPTIONS_OPTIONS_H_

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
#include "fsdp/options.h"

namespace shard8::train {

inline constexpr int kMaxRanks = 1 << 20;

// By name, as they would be typed.
using FlagValues = std::map<std::string, std::string>;

// Where to look for a launcher's variables. By default, in this process's own.
using Environment = std::optional<std::map<std::string, std::string>>;

// What `--config` takes from a run.json beside flags. A text is empty where a flag overrides it.
struct Replay {
  std::string fp8;    // The recipe as JSON, in place of the file that `fp8_config` names.
  std::string model;  // The config that `model` must still have, as JSON.
  std::string data_hash;
  std::string val_data_hash;
  bool may_hide_phases = false;      // The run was resumed by a shard8 that recorded none.
  std::optional<int64_t> last_step;  // Where this phase ends, if another follows.
};

// A struct for each group of flags. Code that needs only some groups takes just those.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SHARD8_GROUP(name, title) struct name {
#define SHARD8_END_GROUP \
  }                      \
  ;
#define SHARD8_FLAG_IN_FIELD(field, type, name, value, ...) type field = value;
// NOLINTEND(bugprone-macro-parentheses)
#include "tools/train/options/flags.inc"

struct Options : InputOptions,
                 BatchOptions,
                 OptimizerOptions,
                 PrecisionOptions,
                 RankOptions,
                 KernelOptions,
                 OutputOptions,
                 FaultOptions,
                 LoraOptions,
                 EvaluationOptions {
  FlagValues given;  // The flags on the command line.
  Replay replay;
  // What to train on when `data` is empty.
  std::string_view default_text;
  // Optional: takes over from `delayed` in every layer that would use it.
  std::shared_ptr<const fp8::CustomRecipe> custom_recipe;
  Environment environment;
  // Optional: called on another thread if a rank is still busy 5 seconds after a failure, as one
  // that hangs in a GPU's driver is. Only ending the process helps then.
  std::function<void(const absl::Status&)> give_up;
  // Optional: each rank's thread calls it once the model is built, and then in every step. After a
  // step in which it is true on any rank, the run saves a checkpoint and ends.
  std::function<bool()> should_stop;
};

enum FlagTrait : uint8_t {
  kPlanned = 1,       // It changes what //tools/plan prints.
  kPath = 2,          // It may name a file, and then differ between hosts.
  kSameTraining = 4,  // A replay needs no new phase where it changes.
};

struct Flag {
  std::string_view name;
  std::string_view group;
  int traits = 0;
};

// Calls `visit(flag, field)` for each flag, in the order of the table.
void ForEachFlag(auto&& options, const auto& visit) {
  std::string_view group;
#define SHARD8_GROUP(name, title) group = title;
#define SHARD8_END_GROUP
#define SHARD8_FLAG_IN_FIELD(field, type, name, value, allowed, traits, help) \
  visit(Flag{#name, group, traits}, options.field);
#include "tools/train/options/flags.inc"
}

// Names the first flag whose value is not allowed, if any.
absl::Status CheckOptions(const Options& options);

// A run that does not train only evaluates or exports, and changes no other file.
inline bool Trains(const EvaluationOptions& options) {
  return !options.eval_only && !options.checkpoint.has_value();
}

// Whether such a run takes its weights from a checkpoint in `out`.
inline bool InspectsCheckpoint(const Options& options) {
  return options.checkpoint.has_value() || (options.eval_only && options.resume);
}

inline bool UsesLora(const LoraOptions& options) {
  return options.lora_rank > 0 || !options.adapter.empty();
}

inline bool IsPipelined(const RankOptions& options) {
  return options.pipeline_ranks > 1 || !options.schedule.empty();
}

inline std::string ScheduleOf(const RankOptions& options) {
  return options.schedule.empty() ? "1f1b" : options.schedule;
}

// Whether --checkpoint_every writes from a copy in host memory, while training goes on. Offloaded
// state may fill the host already.
inline bool SavesInBackground(const OptimizerOptions& options) { return options.offload == "none"; }

// These need options that have passed the check.
// `step` counts from 1.
inline bool TakesFp8Stats(const Options& options, int64_t step) {
  return options.fp8_stats && (step % options.fp8_stats_every == 0 || step == options.steps);
}
// How many ranks, or pipelines of them, train on different data.
int DataRanksOf(const RankOptions& options);
// The microbatches of a step, and the most that one of those ranks gets.
int64_t MicrobatchesOf(const BatchOptions& options);
int64_t RoundsOf(const Options& options);
// The most sequences that an evaluation takes.
inline constexpr int64_t kEvaluatedSteps = 8;
inline int64_t EvalSequencesOf(const Options& options) {
  return options.eval_sequences.value_or(kEvaluatedSteps * options.global_batch);
}
// How many steps take `options.epochs` times this many sequences.
absl::StatusOr<int64_t> StepsForEpochs(const BatchOptions& options, int64_t sequences);
// A note for the user if some ranks idle in a step, or else empty.
std::string DescribeIdleRanks(const Options& options);
int ThreadsOf(const RankOptions& options);
fsdp::Options ShardOptionsOf(const Options& options);
DType ExportTypeOf(const OutputOptions& options);
// `step` counts from 0, up to `steps`.
double LearningRate(const OptimizerOptions& options, int64_t step, int64_t steps);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OPTIONS_OPTIONS_H_
