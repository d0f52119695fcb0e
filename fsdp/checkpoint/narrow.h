// A checkpoint holds narrow masters and moments as FP32, which is exact. So it does not depend on
// how a job keeps them. All memory here is the host's.

#ifndef SHARD8_FSDP_CHECKPOINT_NARROW_H_
#define SHARD8_FSDP_CHECKPOINT_NARROW_H_

#include "absl/types/span.h"
#include "fsdp/optim/kernels.h"
#include "fsdp/state_tensor.h"

namespace shard8::fsdp {

inline bool IsNarrow(StateTensor::Kind kind) {
  return kind != StateTensor::Kind::kSharded && kind != StateTensor::Kind::kWholeOnHost;
}

// Both take as many floats as there are narrow values.
void WidenStored(StateTensor::Kind kind, const Stored& from, absl::Span<float> to);
// Rounds to nearest. Values that `WidenStored` gave for this kind come back as they were.
void NarrowToStored(StateTensor::Kind kind, absl::Span<const float> from, const Stored& to);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_NARROW_H_
