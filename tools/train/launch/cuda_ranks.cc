#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "comm/nccl/nccl_communicator.h"
#include "comm/threads/threads.h"
#include "device/cuda/cuda_device.h"
#include "tools/train/launch/local_ranks.h"
#include "tools/train/options/machine.h"

namespace shard8::train {

absl::StatusOr<LocalRanks> CreateCudaRanks(const LaunchOptions& options) {
  const int count = options.ranks;
  ABSL_ASSIGN_OR_RETURN(const int gpus, cuda::CountDevices());
  if (gpus > 1 && count > gpus) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d ranks need a GPU each, but there are %d; to share one, set CUDA_VISIBLE_DEVICES to it",
        count, gpus));
  }
  const bool one_gpu = gpus == 1 || count == 1;
  LocalRanks ranks = {.bytes_per_rank = INT64_MAX,
                      .host_bytes_per_rank = UsableMemoryBytes() / count};
  for (int rank = 0; rank < count; ++rank) {
    ABSL_ASSIGN_OR_RETURN(ranks.devices.emplace_back(),
                          cuda::CreateDevice({.ordinal = one_gpu ? 0 : rank,
                                              .tune_products = options.tune_products}));
    ABSL_ASSIGN_OR_RETURN(const int64_t free,
                          cuda::FreeMemoryBytes(ranks.devices.back()->ordinal()));
    ranks.bytes_per_rank = std::min(ranks.bytes_per_rank, one_gpu ? free / count : free);
  }
  ranks.placement = one_gpu ? "on one" : "each on its own";
  const auto connect =
      one_gpu ? comm::threads::CreateCommunicators : comm::nccl::CreateCommunicators;
  ABSL_ASSIGN_OR_RETURN(ranks.communicators, connect(ranks.DevicePointers(), options.comm));
  return ranks;
}

absl::StatusOr<LocalRanks> JoinCudaRanks(const LaunchOptions& options, const Launcher& launcher) {
  ABSL_ASSIGN_OR_RETURN(const int gpus, cuda::CountDevices());
  // A launcher may show each process only its own GPU.
  if (gpus > 1 && launcher.local_rank >= gpus) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d is process %d on its host, which has %d GPUs; start one process for each",
        launcher.rank, launcher.local_rank, gpus));
  }
  LocalRanks ranks = {.placement = absl::StrFormat("started by %s, each on its own", launcher.name),
                      .host_bytes_per_rank = UsableMemoryBytes() / launcher.local_size};
  ABSL_ASSIGN_OR_RETURN(ranks.devices.emplace_back(),
                        cuda::CreateDevice({.ordinal = gpus > 1 ? launcher.local_rank : 0,
                                            .tune_products = options.tune_products}));
  ABSL_ASSIGN_OR_RETURN(ranks.bytes_per_rank,
                        cuda::FreeMemoryBytes(ranks.devices.front()->ordinal()));
  ncclUniqueId id = {};
  if (launcher.rank == 0) {
    ABSL_ASSIGN_OR_RETURN(id, comm::nccl::CreateId());
  }
  ABSL_ASSIGN_OR_RETURN(const std::string shared,
                        ShareAtLaunch(options, launcher, {id.internal, sizeof(id.internal)}));
  shared.copy(id.internal, sizeof(id.internal));
  ABSL_ASSIGN_OR_RETURN(ranks.communicators.emplace_back(),
                        comm::nccl::Connect(*ranks.devices.front(), id, comm::Rank(launcher.rank),
                                            launcher.size, options.comm));
  return ranks;
}

}  // namespace shard8::train
