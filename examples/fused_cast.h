#ifndef SHARD8_EXAMPLES_FUSED_CAST_H_
#define SHARD8_EXAMPLES_FUSED_CAST_H_

#include "absl/status/status.h"
#include "fp8/scaler.h"

// Queues max(x, 0) squared, as the FP8 tensor `y` of a slot, on a CUDA stream. `x` and `spare` are
// BF16 with the shape of `y`. `spare` is written only while the slot's scale is not known.
absl::Status SquaredReluToFp8(shard8::Stream& stream, shard8::fp8::Scaler& scaler,
                              shard8::fp8::Slot slot, shard8::View x, shard8::View spare,
                              const shard8::fp8::Tensor& y);

#endif  // SHARD8_EXAMPLES_FUSED_CAST_H_
