#ifndef SHARD8_FP8_HOST_SLOT_H_
#define SHARD8_FP8_HOST_SLOT_H_

#include <vector>

#include "fp8/scaler.h"
#include "fp8/slot_state.h"

namespace shard8::fp8 {

// What the host knows of a slot.
struct Scaler::HostSlot {
  Slot slot;
  const Recipe* recipe = nullptr;
  SlotRule rule;
  // Under a custom recipe this is the scale, and kernels get it by value. Otherwise it copies the
  // device's, and may lag behind it, which is only slower.
  float scale = 0;
  std::vector<double> custom_state;
  bool updated = false;  // Since the last `FinishUpdate`.
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_HOST_SLOT_H_
