// Reading a run.json, for `--config`.

#ifndef SHARD8_TOOLS_TRAIN_REPLAY_H_
#define SHARD8_TOOLS_TRAIN_REPLAY_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/train/options/options.h"

namespace shard8::train {

// Steps of the recorded run that had the same settings.
struct ReplayPhase {
  FlagValues flags;  // Without those that the command line overrides.
  Replay replay;
};

// The phases that remain to be run, in order, and at least one. `overrides` holds the command line.
absl::StatusOr<std::vector<ReplayPhase>> ReadReplay(const std::string& path,
                                                    const Options& overrides);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_REPLAY_H_
