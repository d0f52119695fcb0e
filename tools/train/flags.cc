#include "tools/train/flags.h"

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/flags/flag.h"
#include "absl/flags/internal/parse.h"
#include "absl/flags/reflection.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"
#include "io/input_file.h"
#include "io/json.h"
#include "tools/train/output/run_folder.h"
#include "tools/train/replay.h"

ABSL_FLAG(std::string, config, "",
          "A run's run.json, to replay that run. Other flags override what it recorded");
#define SHARD8_FLAG_IN_FIELD(field, type, name, value, allowed, traits, help) \
  ABSL_FLAG(type, name, shard8::train::Options().field, help);
#include "tools/train/options/flags.inc"

namespace shard8::train {
namespace {

// Abseil has no public way to tell a flag that was given its default from one that was not given.
Options FromFlags() {
  Options options;
  const auto note_if_given = [&](std::string_view name) {
    if (!absl::flags_internal::WasPresentOnCommandLine(name)) return;
    options.given.emplace(name, absl::FindCommandLineFlag(name)->CurrentValue());
  };
  note_if_given("config");
  ForEachFlag(options, [&]<typename T>(const Flag& flag, T& field) {
    field = absl::FindCommandLineFlag(flag.name)->TryGet<T>().value_or(field);
    note_if_given(flag.name);
  });
  return options;
}

absl::StatusOr<Options> WithPhase(ReplayPhase phase, Options options) {
  absl::Status status;
  ForEachFlag(options, [&](const Flag& flag, auto& field) {
    const auto recorded = phase.flags.extract(std::string(flag.name));
    std::string error;
    if (!recorded || absl::ParseFlag(std::string_view{recorded.mapped()}, &field, &error)) return;
    status.Update(absl::InvalidArgumentError(
        absl::StrCat("--", flag.name, " cannot be ", io::Quoted(recorded.mapped()))));
  });
  ABSL_RETURN_IF_ERROR(status);
  options.replay = phase.replay;
  if (phase.flags.empty()) return options;
  return absl::InvalidArgumentError(
      absl::StrCat("this shard8 has no option ", io::Quoted(phase.flags.begin()->first)));
}

absl::StatusOr<std::vector<Options>> Replayed(const std::string& path, const Options& overrides) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<ReplayPhase> recorded, ReadReplay(path, overrides));
  std::vector<Options> phases;
  for (const ReplayPhase& phase : recorded) {
    ABSL_ASSIGN_OR_RETURN(phases.emplace_back(), WithPhase(phase, overrides));
  }
  return phases;
}

}  // namespace

absl::StatusOr<std::vector<Options>> ParseFlags(int argc, char** argv, program::Usage usage,
                                                int shown_traits) {
  usage.groups = {{}};
  ForEachFlag(Options(), [&](const Flag& flag, const auto& /*field*/) {
    const bool shown = (flag.traits & shown_traits) == shown_traits;
    if (shown && usage.groups.back().title != flag.group) usage.groups.push_back({flag.group});
    (shown ? usage.groups.back() : usage.groups.front()).flags.push_back(flag.name);
  });
  ABSL_ASSIGN_OR_RETURN(const auto rest, program::Start(argc, argv, usage));
  if (!rest.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("unexpected argument \"", rest[0], "\"; write flags as --name=value"));
  }
  const Options options = FromFlags();
  // Most likely an unset variable, and training on something else would hide that.
  if (options.given.contains("data") && options.data.empty()) {
    return absl::InvalidArgumentError("--data is empty; name a text file");
  }
  std::string config = absl::GetFlag(FLAGS_config);
  if (!options.given.contains("config")) {
    config = std::filesystem::path(options.out) / kRunFile;
    if (!InspectsCheckpoint(options) || options.out.empty() || !io::Exists(config)) {
      return std::vector{options};
    }
  }
  if (config.empty()) return absl::InvalidArgumentError("--config is empty; name a run.json");
  absl::StatusOr<std::vector<Options>> phases = Replayed(config, options);
  if (!phases.ok()) return Within("--config", phases.status());
  return phases;
}

}  // namespace shard8::train
