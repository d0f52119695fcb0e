#ifndef SHARD8_TOOLS_TRAIN_FLAGS_H_
#define SHARD8_TOOLS_TRAIN_FLAGS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "tools/program/program.h"
#include "tools/train/options/options.h"

namespace shard8::train {

// Calls `program::Start`. There is one result, unless `--config` replays a run of several phases.
// Every flag is accepted, but `--help` shows only those with these traits.
absl::StatusOr<std::vector<Options>> ParseFlags(int argc, char** argv, program::Usage usage,
                                                int shown_traits = 0);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_FLAGS_H_
