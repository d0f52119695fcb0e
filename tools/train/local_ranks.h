#ifndef SHARD8_TOOLS_TRAIN_LOCAL_RANKS_H_
#define SHARD8_TOOLS_TRAIN_LOCAL_RANKS_H_

#include <memory>
#include <string_view>
#include <vector>

#include "absl/base/attributes.h"
#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "tools/train/options.h"

namespace shard8::train {

// The ranks of this process, on the back end that the options name.
struct LocalRanks {
  static absl::StatusOr<LocalRanks> Create(const Options& options);

  std::vector<Device*> DevicePointers() const;

  std::string_view placement = "each on";  // Goes before the device's description.
  std::vector<std::unique_ptr<Device>> devices;
  std::vector<std::unique_ptr<comm::Communicator>> communicators;
};

// Null in a build without CUDA. Ranks get a GPU each and NCCL, or share the only GPU there is.
ABSL_ATTRIBUTE_WEAK absl::StatusOr<LocalRanks> CreateCudaRanks(int count,
                                                               const comm::Options& options);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOCAL_RANKS_H_
