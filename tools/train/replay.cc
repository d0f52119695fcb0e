#include "tools/train/replay.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "io/json.h"
#include "nlohmann/json.hpp"
#include "tools/train/output/run_folder.h"
#include "tools/train/output/run_record.h"

namespace shard8::train {
namespace {

using io::Member;

std::string TextOf(const nlohmann::json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

FlagValues FlagsOf(const nlohmann::json& phase, const Options& overrides) {
  FlagValues flags;
  for (const auto& [name, value] : Member(phase, "options").items()) flags[name] = TextOf(value);
  // A replay is a run of its own, and the recorded recipe stands for the other three.
  for (const char* name : {"out", "resume", "fp8_recipe", "fp8_history", "fp8_margin"}) {
    flags.erase(name);
  }
  if (flags.contains("data") && flags["data"].empty()) flags.erase("data");
  if (overrides.given.contains("ranks") && !Member(phase, "given").contains("threads")) {
    flags.erase("threads");  // They were the cores divided by the old ranks.
  }
  // The tiles may have run where cuDNN could have: under `auto`, or before there was a choice.
  const nlohmann::json& recorded = Member(phase, "options");
  if (Member(recorded, "device") == "cuda" && Member(recorded, "precision") != "fp32" &&
      Member(phase, "attention") != "cudnn") {
    flags["attention"] = "tiled";
  }
  if (overrides.precision == "fp32" ||
      (overrides.given.contains("device") && overrides.device != "cuda")) {
    flags.erase("attention");
  }
  if (overrides.precision != "fp8") {
    for (const char* name : {"fp8_config", "fp8_stats"}) flags.erase(name);
  }
  // `steps` has what the epochs came to, and the one flag replaces the other.
  if (overrides.given.contains("steps")) flags.erase("epochs");
  if (overrides.given.contains("lora_rank")) flags.erase("adapter");
  if (!overrides.adapter.empty() ||
      (overrides.given.contains("lora_rank") && overrides.lora_rank == 0)) {
    for (const char* name : {"lora_rank", "lora_alpha", "lora_targets"}) flags.erase(name);
  }
  if (!Trains(overrides)) {
    // The model and the data are the run's. What to do with them, and on which ranks, is not.
    for (const char* name : {"export", "export_dtype", "prompt", "trace", "fp8_stats", "ranks",
                             "threads", "replicas", "pipeline_ranks", "schedule"}) {
      flags.erase(name);
    }
    if (overrides.given.contains("data")) flags.erase("val_data");
  }
  for (const auto& [name, value] : overrides.given) flags.erase(name);
  return flags;
}

Replay ReplayOf(const nlohmann::json& record, const nlohmann::json& phase,
                const Options& overrides) {
  const auto unless_given = [&](const char* flag, const nlohmann::json& value) {
    return overrides.given.contains(flag) || value.is_null() ? "" : TextOf(value);
  };
  nlohmann::json fp8 = Member(phase, "fp8");
  const bool is_unversioned = !phase.contains("version");
  if (fp8.is_object() && is_unversioned) fp8["max_headroom"] = nullptr;  // There was no cap.
  return {.fp8 = unless_given("fp8_config", fp8),
          .model = unless_given("model", Member(record, "model")),
          .data_hash = unless_given("data", Member(Member(phase, "data"), "hash")),
          .val_data_hash = unless_given("val_data", Member(Member(phase, "val_data"), "hash")),
          .may_hide_phases = is_unversioned && Member(Member(phase, "options"), "resume") == true};
}

bool TrainAlike(ReplayPhase one, ReplayPhase other) {
  for (FlagValues* flags : {&one.flags, &other.flags}) {
    ForEachFlag(Options(), [&](const Flag& flag, const auto& /*field*/) {
      if ((flag.traits & kSameTraining) != 0) flags->erase(std::string(flag.name));
    });
    if ((*flags)["lr_schedule"] == "constant") flags->erase("steps");
  }
  return one.flags == other.flags && one.replay.fp8 == other.replay.fp8 &&
         one.replay.data_hash == other.replay.data_hash;
}

// A run that exports to the folder that it started from renames that folder. `input` names both the
// flag and the export's folder.
absl::Status CheckIsIntact(const nlohmann::json& options, const std::string& input) {
  const std::filesystem::path exported =
      std::filesystem::path(TextOf(Member(options, "out"))) / input;
  std::error_code ignored;
  if (Member(options, "export") != true ||
      !std::filesystem::equivalent(TextOf(Member(options, input)), exported, ignored)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the recorded run exported to its own --", input, "; pass --", input,
      ", with the folder that it started from, such as ", exported.string(), ".earlier"));
}

absl::StatusOr<int64_t> StepsDone(const Options& overrides) {
  // The checkpoint of a step belongs to the phase that took that step.
  const int64_t back = Trains(overrides) ? 0 : 1;
  if (overrides.checkpoint.has_value()) return std::max<int64_t>(0, *overrides.checkpoint - back);
  if (!overrides.resume) return 0;
  ABSL_ASSIGN_OR_RETURN(
      const auto saved,
      fsdp::ListCheckpoints(std::filesystem::path(overrides.out) / kCheckpointsFolder));
  return saved.empty() ? 0 : std::max<int64_t>(0, saved.back() - back);
}

}  // namespace

absl::StatusOr<std::vector<ReplayPhase>> ReadReplay(const std::string& path,
                                                    const Options& overrides) {
  std::error_code ignored;
  const std::string file =
      std::filesystem::is_directory(path, ignored) ? absl::StrCat(path, "/", kRunFile) : path;
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json record, ReadRunRecord(file));
  ABSL_ASSIGN_OR_RETURN(const int64_t done, StepsDone(overrides));
  for (const std::string& input : {std::string(kModelFolder), std::string(kAdapterFolder)}) {
    if (done > 0 || InspectsCheckpoint(overrides) || overrides.given.contains(input)) continue;
    ABSL_RETURN_IF_ERROR(CheckIsIntact(Member(record, "options"), input));
  }
  const nlohmann::json& all = record["phases"];
  if (const auto first = all[0]["first_step"].get<int64_t>(); first > done + 1) {
    return absl::FailedPreconditionError(absl::StrCat(file, " records only the steps from ", first,
                                                      " on; pass --resume, with an --out that ",
                                                      "holds the checkpoint of step ", first - 1));
  }
  const auto replay_of = [&](const nlohmann::json& recorded) {
    return ReplayPhase{FlagsOf(recorded, overrides), ReplayOf(record, recorded, overrides)};
  };
  std::vector<ReplayPhase> phases = {replay_of(all[0])};
  for (size_t i = 1; i < all.size(); ++i) {
    ReplayPhase& previous = phases.back();
    const auto first = all[i]["first_step"].get<int64_t>();
    const bool trained = first <= io::ToCount(Member(all[i]["options"], "steps")).value_or(first);
    if (overrides.given.contains("steps") && (!trained || first > overrides.steps)) break;
    if (!trained) {
      // The run was cut back to a checkpoint, unless this phase only exported or evaluated.
      if (previous.flags["steps"] != absl::StrCat(first - 1)) previous.replay.last_step = first - 1;
      break;
    }
    ReplayPhase phase = replay_of(all[i]);
    if (first <= done + 1) {
      previous = std::move(phase);
    } else if (TrainAlike(previous, phase)) {
      phase.replay.may_hide_phases |= previous.replay.may_hide_phases;
      previous = std::move(phase);
    } else {
      previous.replay.last_step = first - 1;
      phases.push_back(std::move(phase));
    }
  }
  if (!Trains(overrides)) phases.resize(1);
  return phases;
}

}  // namespace shard8::train
