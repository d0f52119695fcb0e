#ifndef SHARD8_TOOLS_TRAIN_LAUNCH_RENDEZVOUS_H_
#define SHARD8_TOOLS_TRAIN_LAUNCH_RENDEZVOUS_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tools/train/launch/launcher.h"

namespace shard8::train {

// Collective. Returns rank 0's text, passed through a file below `folder`, which all ranks must
// see. The files of a job that died are never mistaken for this one's, even under the same key.
absl::StatusOr<std::string> ShareThroughFile(const std::filesystem::path& folder,
                                             const Launcher& launcher, std::string_view text,
                                             absl::Duration timeout);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LAUNCH_RENDEZVOUS_H_
