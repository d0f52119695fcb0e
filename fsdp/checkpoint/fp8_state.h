// A scaler's state as tensors of a checkpoint, each under the name of its product's weight.

#ifndef SHARD8_FSDP_CHECKPOINT_FP8_STATE_H_
#define SHARD8_FSDP_CHECKPOINT_FP8_STATE_H_

#include "absl/status/statusor.h"
#include "fp8/scaler.h"
#include "fsdp/checkpoint/contents.h"
#include "fsdp/checkpoint/reader.h"

namespace shard8::fsdp {

void AddFp8State(const fp8::ScalerState& state, Contents& contents);

// What the checkpoint has for this scaler's products. `LoadState` will accept it. If it has
// nothing, the scaler counts on from `step`, the checkpoint's own.
absl::StatusOr<fp8::ScalerState> ReadFp8State(CheckpointReader& reader, const fp8::Scaler& scaler,
                                              int64_t step);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CHECKPOINT_FP8_STATE_H_
