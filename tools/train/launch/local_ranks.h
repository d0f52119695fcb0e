#ifndef SHARD8_TOOLS_TRAIN_LAUNCH_LOCAL_RANKS_H_
#define SHARD8_TOOLS_TRAIN_LAUNCH_LOCAL_RANKS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/attributes.h"
#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "tools/train/launch/launcher.h"
#include "tools/train/options/options.h"

namespace shard8::train {

struct LaunchOptions : RankOptions {
  comm::Options comm;
  std::string shared_folder;  // Where processes without MPI find each other.
  bool tune_products = false;
};

// The ranks of this process, on the back end that the options name: all of the run's, or the one
// that a launcher started.
struct LocalRanks {
  static absl::StatusOr<LocalRanks> Create(const LaunchOptions& options,
                                           const std::optional<Launcher>& launcher);

  std::vector<Device*> DevicePointers() const;

  std::string placement = "each on";  // Goes before the device's description.
  int64_t bytes_per_rank = 0;
  int64_t host_bytes_per_rank = 0;  // Of ranks on GPUs.
  bool on_mpi = false;
  std::vector<std::unique_ptr<Device>> devices;
  std::vector<std::unique_ptr<comm::Communicator>> communicators;
};

// Collective. Returns rank 0's text, by way of MPI if the launcher has it, and else of a file.
absl::StatusOr<std::string> ShareAtLaunch(const LaunchOptions& options, const Launcher& launcher,
                                          std::string_view text);

// Loading MPI's libraries takes time and changes the process, so a program can leave that to a twin
// that links them: a file beside it, whose name has "_mpi" added. If the launcher offers MPI and
// this program has none, this replaces the process by that twin. It returns if there is none.
void SwitchToMpiProgram(char** argv);

// Null in a build without CUDA. Ranks get a GPU each and NCCL, or share the only GPU there is.
ABSL_ATTRIBUTE_WEAK absl::StatusOr<LocalRanks> CreateCudaRanks(const LaunchOptions& options);
ABSL_ATTRIBUTE_WEAK absl::StatusOr<LocalRanks> JoinCudaRanks(const LaunchOptions& options,
                                                             const Launcher& launcher);

// Null in a program that does not link //tools/train:mpi.
ABSL_ATTRIBUTE_WEAK absl::StatusOr<std::unique_ptr<comm::Communicator>> ConnectMpi(
    Device& device, const comm::Options& options);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LAUNCH_LOCAL_RANKS_H_
