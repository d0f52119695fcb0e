// Not public. The recipe's state in device memory, and the arithmetic on it that all back ends
// share.

#ifndef SHARD8_FP8_SLOT_STATE_H_
#define SHARD8_FP8_SLOT_STATE_H_

#include <cstdint>

#include "device/host_device.h"
#include "fp8/rounding.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

// What a slot has seen since its last update. Every field merges by MAX, within a rank and across
// ranks, and zero is the empty record.
struct SlotRecord {
  uint32_t amax;
  uint32_t ran;
  uint32_t scale_max;           // Bits.
  uint32_t inverted_scale_min;  // Complemented bits.
};

// The same for statistics, which merge by addition.
struct SlotCounts {
  uint64_t elements;
  uint64_t saturated;
  uint64_t underflowed;
  ExactSum energy;
  ExactSum error;
};

// How a slot's next scale comes about.
struct SlotRule {
  // From the largest amax of its history, and the most recent.
  SHARD8_HOST_DEVICE float NextScale(uint32_t largest, uint32_t latest) const {
    const uint32_t cap = ToBits(FromBits(latest) * headroom);
    return scale.For(largest < cap ? largest : cap);
  }

  ScaleRule scale;
  int64_t offset = 0;  // Of its history among all.
  int64_t length = 0;  // Zero if it has none.
  float headroom = 0;  // A power of two, or infinity.
};

// The first of these that is there and not zero gives the scale. The pointers are to device memory.
struct ScaleSource {
  float given = 0;
  const float* stored = nullptr;
  const uint32_t* amax = nullptr;
  ScaleRule rule;

  SHARD8_HOST_DEVICE float Resolve() const {
    if (given > 0) return given;
    if (stored != nullptr && (*stored > 0 || amax == nullptr)) return *stored;
    return rule.For(*amax);
  }
};

// Writes the scale of a tensor that has only one.
SHARD8_HOST_DEVICE inline void SetScale(TensorState& state, float scale) {
  state.scale = scale;
  state.inverse_scale = 1 / scale;
  state.scale_max = ToBits(scale);
  state.inverted_scale_min = ~ToBits(scale);
}

// `counts` may be null.
SHARD8_HOST_DEVICE inline void Merge(const TensorState& state, SlotRecord& record,
                                     SlotCounts* counts) {
  record.ran = 1;
  record.amax = Larger(record.amax, state.amax);
  record.scale_max = Larger(record.scale_max, state.scale_max);
  record.inverted_scale_min = Larger(record.inverted_scale_min, state.inverted_scale_min);
  if (counts == nullptr) return;
  counts->elements += state.elements;
  counts->saturated += state.saturated;
  counts->underflowed += state.underflowed;
  counts->energy.Add(state.energy);
  counts->error.Add(state.error);
}

// Slots are stored by role: all inputs, all weights, all gradients. Every rank that owns a slice of
// a weight records it, not knowing whether any rank ran the product; the input's record says so.
SHARD8_HOST_DEVICE inline bool Ran(const SlotRecord* records, int slot, int products) {
  const bool is_weight = slot / products == 1;
  return records[slot].ran != 0 && (!is_weight || records[slot - products].ran != 0);
}

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_SLOT_STATE_H_
