#include "tools/train/launch/local_ranks.h"

#include <unistd.h>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "comm/threads/threads.h"
#include "device/cpu/cpu_device.h"
#include "tools/program/installation.h"
#include "tools/train/launch/rendezvous.h"
#include "tools/train/options/machine.h"

namespace shard8::train {
namespace {

absl::Status AddCpu(const LaunchOptions& options, LocalRanks& ranks) {
  ABSL_ASSIGN_OR_RETURN(ranks.devices.emplace_back(),
                        cpu::CreateDevice({.threads = options.threads.value_or(1),
                                           .memory_limit = ranks.bytes_per_rank}));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<comm::Communicator>> JoinMpi(Device& device,
                                                            const LaunchOptions& options,
                                                            const Launcher& launcher) {
  if (ConnectMpi == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s started this program, but it has no MPI; keep %s_mpi beside it, or in a program of "
        "your own link //tools/train:mpi",
        launcher.name, program::OwnPath().filename().string()));
  }
  ABSL_ASSIGN_OR_RETURN(auto ranks, ConnectMpi(device, options.comm));
  if (ranks->size() == launcher.size && ranks->rank().value() == launcher.rank) return ranks;
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s started this as rank %d of %d, but MPI made it rank %v of %d; use the mpirun of the MPI "
      "that it links, as the manual's launching.md shows",
      launcher.name, launcher.rank, launcher.size, ranks->rank(), ranks->size()));
}

absl::StatusOr<LocalRanks> CreateCpuRanks(const LaunchOptions& options) {
  LocalRanks ranks = {.bytes_per_rank = UsableMemoryBytes() / options.ranks};
  for (int rank = 0; rank < options.ranks; ++rank) ABSL_RETURN_IF_ERROR(AddCpu(options, ranks));
  ABSL_ASSIGN_OR_RETURN(ranks.communicators,
                        comm::threads::CreateCommunicators(ranks.DevicePointers(), options.comm));
  return ranks;
}

absl::StatusOr<LocalRanks> JoinCpuRanks(const LaunchOptions& options, const Launcher& launcher) {
  LocalRanks ranks = {.placement = absl::StrFormat("started by %s, each on", launcher.name),
                      .bytes_per_rank = UsableMemoryBytes() / launcher.local_size,
                      .on_mpi = true};
  ABSL_RETURN_IF_ERROR(AddCpu(options, ranks));
  ABSL_ASSIGN_OR_RETURN(ranks.communicators.emplace_back(),
                        JoinMpi(*ranks.devices.front(), options, launcher));
  return ranks;
}

}  // namespace

std::vector<Device*> LocalRanks::DevicePointers() const {
  std::vector<Device*> pointers;
  pointers.reserve(devices.size());
  for (const auto& device : devices) pointers.push_back(device.get());
  return pointers;
}

absl::StatusOr<LocalRanks> LocalRanks::Create(const LaunchOptions& options,
                                              const std::optional<Launcher>& launcher) {
  if (!launcher.has_value() && options.ranks > comm::threads::kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--ranks must be from 1 to %d in one process, not %d",
                        comm::threads::kMaxRanks, options.ranks));
  }
  if (options.device == "cpu") {
    return launcher && launcher->has_mpi ? JoinCpuRanks(options, *launcher)
                                         : CreateCpuRanks(options);
  }
  if (CreateCudaRanks == nullptr) {
    return absl::FailedPreconditionError(
        "--device=cuda: this build has no CUDA back end; build with --config=cuda");
  }
  return launcher ? JoinCudaRanks(options, *launcher) : CreateCudaRanks(options);
}

absl::StatusOr<std::string> ShareAtLaunch(const LaunchOptions& options, const Launcher& launcher,
                                          std::string_view text) {
  if (!launcher.has_mpi) {
    return ShareThroughFile(options.shared_folder, launcher, text, options.comm.timeout);
  }
  ABSL_ASSIGN_OR_RETURN(const auto device, cpu::CreateDevice());
  ABSL_ASSIGN_OR_RETURN(const auto ranks, JoinMpi(*device, options, launcher));
  return ranks->BroadcastText(text, comm::Rank(0), "NCCL's id");
}

void SwitchToMpiProgram(char** argv) {
  const std::optional<Launcher> launcher = Launcher::Detect("cpu").value_or(std::nullopt);
  if (ConnectMpi != nullptr || !launcher.has_value() || !launcher->has_mpi) return;
  execv(program::OwnPath().concat("_mpi").c_str(), argv);
}

}  // namespace shard8::train
