#include "tools/train/flags.h"

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/flags/flag.h"
#include "absl/flags/internal/parse.h"
#include "absl/flags/reflection.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "io/json.h"
#include "tools/program/program.h"
#include "tools/train/replay.h"

namespace {

using shard8::train::Options;

// Abseil reads an empty value of an optional flag as none.
struct GivenPath {
  std::optional<std::string> path;
};

bool AbslParseFlag(std::string_view text, GivenPath* flag, std::string* /*error*/) {
  flag->path = text;
  return true;
}

std::string AbslUnparseFlag(const GivenPath& flag) { return flag.path.value_or(""); }

}  // namespace

ABSL_FLAG(GivenPath, config, {},
          "A run's run.json, to replay that run. Other flags override what it recorded");
ABSL_FLAG(std::string, model, Options().model,
          "tiny, small, wide, a Hugging Face config.json, or a folder with that and safetensors");
ABSL_FLAG(
    GivenPath, data, {},
    "A text file, whose bytes are tokens, or a folder or glob of llm.c token shards. By default, "
    "shard8's own docs and sources");
ABSL_FLAG(std::string, val_data, Options().val_data,
          "Text or shards to evaluate on, every 100 steps and after the last");
ABSL_FLAG(std::string, out, Options().out, "The run's folder. By default, a new one under runs/");
ABSL_FLAG(std::string, device, Options().device, "cpu or cuda");
ABSL_FLAG(int, ranks, Options().ranks, "Ranks in this process; a launcher's ranks replace them");
ABSL_FLAG(std::optional<int>, threads, Options().threads,
          "Threads per rank. By default, the cores divided by the ranks");
ABSL_FLAG(int64_t, steps, Options().steps, "Optimizer steps");
ABSL_FLAG(int64_t, seq_len, Options().seq_len, "Tokens per sequence");
ABSL_FLAG(int64_t, microbatch_size, Options().microbatch_size, "Sequences per microbatch");
ABSL_FLAG(int64_t, global_batch, Options().global_batch, "Sequences per step, over all ranks");
ABSL_FLAG(double, lr, Options().lr, "The peak learning rate of AdamW");
ABSL_FLAG(std::string, lr_schedule, Options().lr_schedule, "constant, or cosine down to zero");
ABSL_FLAG(int64_t, warmup_steps, Options().warmup_steps,
          "Steps over which the learning rate rises to its peak");
ABSL_FLAG(double, weight_decay, Options().weight_decay, "Applies to matrices, not to vectors");
ABSL_FLAG(double, clip_norm, Options().clip_norm,
          "The largest gradient norm; 0 turns clipping off");
ABSL_FLAG(uint64_t, seed, Options().seed,
          "For initial weights, shuffling, stochastic rounding and the sample");
ABSL_FLAG(bool, shuffle, Options().shuffle,
          "Whether to take the sequences in a new random order in each epoch");
ABSL_FLAG(std::string, precision, Options().precision, "fp32, bf16 or fp8");
ABSL_FLAG(std::optional<std::string>, fp8_recipe, Options().fp8_recipe,
          "delayed (the default), current, rowwise, blockwise or mxfp8");
ABSL_FLAG(std::optional<int>, fp8_history, Options().fp8_history,
          "How many amaxes a delayed scale looks back on. By default, 1024");
ABSL_FLAG(std::optional<int>, fp8_margin, Options().fp8_margin,
          "Powers of two of headroom above the amax. By default, 0");
ABSL_FLAG(
    std::string, fp8_config, Options().fp8_config,
    "A JSON file with every recipe option, by tensor role and layer; see fp8.md in the manual");
ABSL_FLAG(bool, fp8_stats, Options().fp8_stats, "Also write fp8.jsonl");
ABSL_FLAG(int, replicas, Options().replicas,
          "Copies of the model, each sharded over ranks / replicas");
ABSL_FLAG(bool, reshard_after_forward, Options().reshard_after_forward,
          "When false, all weights stay gathered from the forward to the backward pass");
ABSL_FLAG(bool, recompute, Options().recompute,
          "Run each block's forward again in its backward, to keep fewer activations");
ABSL_FLAG(std::string, freeze, Options().freeze,
          "A regular expression; parameters whose names contain a match are not trained");
ABSL_FLAG(bool, reproducible, Options().reproducible, "The same bits at any rank count");
ABSL_FLAG(int64_t, checkpoint_every, Options().checkpoint_every,
          "Save a checkpoint after every so many steps and after the last; with 0, only when "
          "interrupted");
ABSL_FLAG(bool, resume, Options().resume,
          "Continue from the newest complete checkpoint in --out, at any rank count");
ABSL_FLAG(bool, export, Options().export_model,
          "Write the trained model to model/ in --out, as a Hugging Face folder");
ABSL_FLAG(int, pipeline_ranks, Options().pipeline_ranks,
          "Ranks along the pipeline; --ranks is the total");
ABSL_FLAG(std::string, schedule, Options().schedule,
          "gpipe, 1f1b (the default of a pipeline), interleaved, zero_bubble, or a CSV file");
ABSL_FLAG(absl::Duration, timeout, Options().timeout,
          "How long a collective may wait for other ranks, as in 30s");
ABSL_FLAG(bool, check_collectives, Options().check_collectives,
          "Compare each collective among the ranks before it runs, which is slow");
ABSL_FLAG(bool, trace, Options().trace, "Also write trace.json, for Perfetto");
ABSL_FLAG(bool, allow_high_loss, Options().allow_high_loss,
          "Save, export and succeed however far the loss has risen, as long as it is finite");

namespace shard8::train {
namespace {

bool IsOurs(const absl::CommandLineFlag& flag) {
  return flag.Filename() == absl::GetFlagReflectionHandle(FLAGS_config).Filename();
}

// Abseil has no public way to tell a flag that was given its default from one that was not given.
FlagValues GivenFlags() {
  FlagValues given;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (!IsOurs(*flag) || !absl::flags_internal::WasPresentOnCommandLine(name)) continue;
    given.emplace(name, flag->CurrentValue());
  }
  return given;
}

Options FromFlags(const FlagValues& given) {
  return Options{
      .model = absl::GetFlag(FLAGS_model),
      .data = absl::GetFlag(FLAGS_data).path.value_or(""),
      .val_data = absl::GetFlag(FLAGS_val_data),
      .out = absl::GetFlag(FLAGS_out),
      .device = absl::GetFlag(FLAGS_device),
      .ranks = absl::GetFlag(FLAGS_ranks),
      .threads = absl::GetFlag(FLAGS_threads),
      .steps = absl::GetFlag(FLAGS_steps),
      .seq_len = absl::GetFlag(FLAGS_seq_len),
      .microbatch_size = absl::GetFlag(FLAGS_microbatch_size),
      .global_batch = absl::GetFlag(FLAGS_global_batch),
      .lr = absl::GetFlag(FLAGS_lr),
      .lr_schedule = absl::GetFlag(FLAGS_lr_schedule),
      .warmup_steps = absl::GetFlag(FLAGS_warmup_steps),
      .weight_decay = absl::GetFlag(FLAGS_weight_decay),
      .clip_norm = absl::GetFlag(FLAGS_clip_norm),
      .seed = absl::GetFlag(FLAGS_seed),
      .shuffle = absl::GetFlag(FLAGS_shuffle),
      .precision = absl::GetFlag(FLAGS_precision),
      .fp8_recipe = absl::GetFlag(FLAGS_fp8_recipe),
      .fp8_history = absl::GetFlag(FLAGS_fp8_history),
      .fp8_margin = absl::GetFlag(FLAGS_fp8_margin),
      .fp8_config = absl::GetFlag(FLAGS_fp8_config),
      .fp8_stats = absl::GetFlag(FLAGS_fp8_stats),
      .replicas = absl::GetFlag(FLAGS_replicas),
      .reshard_after_forward = absl::GetFlag(FLAGS_reshard_after_forward),
      .recompute = absl::GetFlag(FLAGS_recompute),
      .freeze = absl::GetFlag(FLAGS_freeze),
      .reproducible = absl::GetFlag(FLAGS_reproducible),
      .pipeline_ranks = absl::GetFlag(FLAGS_pipeline_ranks),
      .schedule = absl::GetFlag(FLAGS_schedule),
      .checkpoint_every = absl::GetFlag(FLAGS_checkpoint_every),
      .resume = absl::GetFlag(FLAGS_resume),
      .export_model = absl::GetFlag(FLAGS_export),
      .timeout = absl::GetFlag(FLAGS_timeout),
      .check_collectives = absl::GetFlag(FLAGS_check_collectives),
      .trace = absl::GetFlag(FLAGS_trace),
      .allow_high_loss = absl::GetFlag(FLAGS_allow_high_loss),
      .given = given,
  };
}

absl::StatusOr<Options> WithPhase(const ReplayPhase& phase, const FlagValues& given) {
  // `absl::FlagSaver` would log each flag that it restores.
  std::map<absl::CommandLineFlag*, std::string> before;
  std::string error;
  for (const auto& [name, value] : phase.flags) {
    absl::CommandLineFlag* flag = absl::FindCommandLineFlag(name);
    if (flag == nullptr || !IsOurs(*flag)) {
      return absl::InvalidArgumentError(
          absl::StrCat("this shard8 has no option ", io::Quoted(name)));
    }
    before[flag] = flag->CurrentValue();
    if (!flag->ParseFrom(value, &error)) return absl::InvalidArgumentError(error);
  }
  Options options = FromFlags(given);
  options.replay = phase.replay;
  for (const auto& [flag, value] : before) flag->ParseFrom(value, &error);
  return options;
}

absl::StatusOr<std::vector<Options>> Replayed(const std::string& path, const Options& overrides) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<ReplayPhase> recorded, ReadReplay(path, overrides));
  std::vector<Options> phases;
  for (const ReplayPhase& phase : recorded) {
    ABSL_ASSIGN_OR_RETURN(phases.emplace_back(), WithPhase(phase, overrides.given));
  }
  return phases;
}

}  // namespace

absl::StatusOr<std::vector<Options>> ParseFlags(int argc, char** argv, std::string_view purpose) {
  ABSL_ASSIGN_OR_RETURN(const auto rest, program::Start(argc, argv, purpose));
  if (!rest.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("unexpected argument \"", rest[0], "\"; write flags as --name=value"));
  }
  // Most likely an unset variable, and training on something else would hide that.
  if (absl::GetFlag(FLAGS_data).path == "") {
    return absl::InvalidArgumentError("--data is empty; name a text file");
  }
  const std::optional<std::string> config = absl::GetFlag(FLAGS_config).path;
  if (config == "") return absl::InvalidArgumentError("--config is empty; name a run.json");
  const Options options = FromFlags(GivenFlags());
  if (!config.has_value()) return std::vector{options};
  absl::StatusOr<std::vector<Options>> phases = Replayed(*config, options);
  if (!phases.ok()) return Within("--config", phases.status());
  return phases;
}

}  // namespace shard8::train
