#ifndef SHARD8_FP8_HOST_SLOT_H_
#define SHARD8_FP8_HOST_SLOT_H_

#include <vector>

#include "fp8/scaler.h"
#include "fp8/slot_state.h"

namespace shard8::fp8 {

// What the host knows of a slot.
struct Scaler::HostSlot {
  float FirstScale() const {
    return recipe->scaling == Scaling::kDelayed && recipe->options(slot.role).start_at_one ? 1 : 0;
  }

  Slot slot;
  const Recipe* recipe = nullptr;
  SlotRule rule;
  // Under a custom recipe this is the scale, and kernels get it by value. Otherwise it copies the
  // device's, and may lag behind it, which is only slower.
  float scale = 0;
  float custom_scale = 0;  // Zero before the recipe's first answer.
  std::vector<double> custom_state;
  int64_t unread_step = 0;  // Of an update that `FinishUpdate` has yet to see.
  // Each update moves this by one: up if the amax saturated, down if it starved, and else to zero.
  int misfits = 0;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_HOST_SLOT_H_
