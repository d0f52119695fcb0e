#ifndef SHARD8_FP8_CAST_TARGET_H_
#define SHARD8_FP8_CAST_TARGET_H_

#include <array>
#include <cstdint>

#include "absl/status/status.h"
#include "fp8/slot_state.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

// All that a kernel needs to write a slot's tensor, as a plain value that can be its argument.
// `Scaler::PrepareCast` makes one, which serves one cast. fp8/cuda/tile_writer.h is the kernel's
// part.
struct CastTarget {
  // How many slots one cast can be recorded in.
  static constexpr int kMaxSlots = 4;

  constexpr bool empty() const { return to.state == nullptr; }

  Tensor to;
  // The rest is the scaler's own, and may change.
  ScaleSource scale;
  bool count = false;  // Whether to take statistics.
  Dither dither;
  // With none, the amax and the counts go to the tensor's state, which is zero but for an amax of
  // the same values.
  int slots = 0;
  std::array<SlotRecord*, kMaxSlots> records = {};
  std::array<SlotCounts*, kMaxSlots> counts = {};  // Null unless `count`.
};

// Casts `source`, FP32 or BF16 with the target's shape, in one pass on any back end. It is as
// thread-safe as the stream.
absl::Status CastTo(Stream& stream, View source, const CastTarget& target);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_CAST_TARGET_H_
