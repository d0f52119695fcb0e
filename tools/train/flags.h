#ifndef SHARD8_TOOLS_TRAIN_FLAGS_H_
#define SHARD8_TOOLS_TRAIN_FLAGS_H_

#include "absl/status/statusor.h"
#include "tools/train/options.h"

namespace shard8::train {

// Moves to the directory of the caller of `bazel run`, so that relative paths mean what they
// expect. Exits after `--help`, and after reporting an unknown flag or a value of the wrong type.
absl::StatusOr<Options> ParseFlags(int argc, char** argv, std::string_view purpose);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_FLAGS_H_
