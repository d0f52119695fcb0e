#ifndef SHARD8_TOOLS_TRAIN_FLAGS_H_
#define SHARD8_TOOLS_TRAIN_FLAGS_H_

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/train/options.h"

namespace shard8::train {

// Calls `program::Start`. There is one result, unless `--config` replays a run of several phases.
absl::StatusOr<std::vector<Options>> ParseFlags(int argc, char** argv, std::string_view purpose);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_FLAGS_H_
