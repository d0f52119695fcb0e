// The folder that holds a run's checkpoints, each in a subfolder. Only rank 0 changes its entries.

#ifndef SHARD8_FSDP_CHECKPOINT_FOLDER_H_
#define SHARD8_FSDP_CHECKPOINT_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/statusor.h"

namespace shard8::fsdp {

std::filesystem::path StepFolder(const std::filesystem::path& root, int64_t step);

// Those with a manifest, in rising order.
absl::StatusOr<std::vector<int64_t>> CompleteSteps(const std::filesystem::path& root);

// Makes the step's folder. It renames the `damaged` checkpoints, so that they are neither in the
// way nor counted as kept, and removes what unfinished saves left.
absl::Status PrepareStep(const std::filesystem::path& root, int64_t step,
                         const std::set<int64_t>& damaged);

// Writes the manifest of the ranks' files, unless their slices overlap with different values.
absl::Status CommitStep(const std::filesystem::path& root, int64_t step, int ranks);

// Removes all but the newest `keep` checkpoints. If there are too many, `dead_end` goes first.
absl::Status Prune(const std::filesystem::path& root, int keep, std::optional<int64_t> dead_end);

// Removes only files that a save writes, and nothing that is reached through a link.
absl::Status RemoveStep(const std::filesystem::path& root, int64_t step);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_FOLDER_H_
