#ifndef SHARD8_FSDP_STATE_TENSOR_H_
#define SHARD8_FSDP_STATE_TENSOR_H_

#include <cstdint>
#include <string>

#include "device/view.h"

namespace shard8::fsdp {

// Something that an optimizer keeps for one parameter. A checkpoint saves it from `view`, and loads
// it into `view`. It is a plain value.
struct StateTensor {
  enum class Kind : uint8_t {
    // Device memory, or that of `Device::AllocateHost`, with one element for each of this rank's
    // `ParamShard::weights`.
    kSharded,
    // Ordinary host memory that is the same on all ranks, such as a step count.
    kWholeOnHost,
    // Not public. Like `kSharded`, for narrow values, which a checkpoint holds as FP32.
    kNarrowBF16,
    kNarrowSigned,
    kNarrowUnsigned,
  };

  int param = 0;  // An index into `ShardManager::params`.
  // As in "sgd.momentum": without a slash, not "weights" or "caller", and not starting with "fp8.".
  std::string name;
  View view;
  Kind kind = Kind::kSharded;
  View block_bases = {};  // Not public. Of an 8-bit moment.
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_STATE_TENSOR_H_
