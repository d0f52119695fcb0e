#include "tools/train/local_ranks.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/threads/threads.h"
#include "device/cpu/cpu_device.h"
#include "tools/train/machine.h"

namespace shard8::train {

std::vector<Device*> LocalRanks::DevicePointers() const {
  std::vector<Device*> pointers;
  pointers.reserve(devices.size());
  for (const auto& device : devices) pointers.push_back(device.get());
  return pointers;
}

absl::StatusOr<LocalRanks> LocalRanks::Create(const Options& options) {
  if (options.ranks > comm::threads::kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrCat("--ranks must be from 1 to ",
                                                   comm::threads::kMaxRanks,
                                                   " in one process, not ", options.ranks));
  }
  if (options.device == "cuda") {
    if (CreateCudaRanks != nullptr) return CreateCudaRanks(options.ranks, {});
    return absl::FailedPreconditionError(
        "--device=cuda: this build has no CUDA back end; build with --config=cuda");
  }
  LocalRanks ranks;
  for (int rank = 0; rank < options.ranks; ++rank) {
    ABSL_ASSIGN_OR_RETURN(ranks.devices.emplace_back(),
                          cpu::CreateDevice({.threads = options.threads.value_or(1),
                                             .memory_limit = UsableMemoryBytes() / options.ranks}));
  }
  ABSL_ASSIGN_OR_RETURN(ranks.communicators,
                        comm::threads::CreateCommunicators(ranks.DevicePointers()));
  return ranks;
}

}  // namespace shard8::train
