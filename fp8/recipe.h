#ifndef SHARD8_FP8_RECIPE_H_
#define SHARD8_FP8_RECIPE_H_

#include "device/dtype.h"

namespace shard8::fp8 {

inline constexpr int kMaxHistory = 1 << 16;
inline constexpr int kMaxMargin = 32;

// Delayed scaling: scale = MaxValue(format) * 2^-margin / amax, with the amax of earlier updates.
struct Recipe {
  // The amax is the largest of this many recorded values, so 1 means the most recent.
  int history = 1024;
  // From -kMaxMargin to kMaxMargin.
  int margin = 0;
  // Inputs and weights are E4M3. Gradients are this: E5M2 or E4M3.
  DType gradient_format = DType::kE5M2;
  // A slot with no history scales each tensor by its own amax, and a sharded weight by the amax of
  // the whole. This uses 1 instead, which flushes small first gradients to zero.
  bool start_at_one = false;
  // Counts saturated and underflowed elements, for one more all-reduce in each update.
  bool statistics = false;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_RECIPE_H_
