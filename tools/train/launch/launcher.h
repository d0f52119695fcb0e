#ifndef SHARD8_TOOLS_TRAIN_LAUNCH_LAUNCHER_H_
#define SHARD8_TOOLS_TRAIN_LAUNCH_LAUNCHER_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tools/train/options/options.h"

namespace shard8::train {

// What started this process as one rank of a job. docs/launching.md lists the variables.
struct Launcher {
  // None for a process on its own. A launcher that this cannot serve is an error.
  static absl::StatusOr<std::optional<Launcher>> Detect(std::string_view device,
                                                        const Environment& environment = {});

  std::string name;
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // Among the processes on this host.
  int local_size = 1;
  bool has_mpi = false;
  std::string job;  // Without MPI: the same on all ranks, and unlike that of other live jobs.
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LAUNCH_LAUNCHER_H_
