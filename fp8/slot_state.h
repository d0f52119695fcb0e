// The recipe's state in device memory, and the arithmetic on it that all back ends share.

#ifndef SHARD8_FP8_SLOT_STATE_H_
#define SHARD8_FP8_SLOT_STATE_H_

#include <cfloat>
#include <cstdint>
#include <cstring>

#include "device/host_device.h"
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
};

SHARD8_HOST_DEVICE inline float FromBits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

SHARD8_HOST_DEVICE inline uint32_t ToBits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

SHARD8_HOST_DEVICE inline bool IsFinite(uint32_t amax) { return amax < 0x7F800000U; }

// Whether an amax enters a history. Zero says nothing about the range, and an infinity would freeze
// the scale for the length of the history.
SHARD8_HOST_DEVICE inline bool IsUsable(uint32_t amax) { return amax != 0 && IsFinite(amax); }

// The scale that takes `amax` to `limit`.
SHARD8_HOST_DEVICE inline float ScaleFor(uint32_t amax, float limit) {
  if (!IsUsable(amax)) return 1.0F;
  const float scale = limit / FromBits(amax);
  if (scale > FLT_MAX) return FLT_MAX;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

// Scaled magnitudes above this count as saturated. An amax times its own scale can round to one
// step above the format's largest value, which loses nothing.
SHARD8_HOST_DEVICE inline float SaturationThreshold(float max_value) {
  return FromBits(ToBits(max_value) + 1);
}

SHARD8_HOST_DEVICE inline uint32_t Larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

// `counts` may be null.
SHARD8_HOST_DEVICE inline void Merge(const TensorState& state, SlotRecord& record,
                                     SlotCounts* counts) {
  record.ran = 1;
  record.amax = Larger(record.amax, state.amax);
  record.scale_max = Larger(record.scale_max, ToBits(state.scale));
  record.inverted_scale_min = Larger(record.inverted_scale_min, ~ToBits(state.scale));
  if (counts == nullptr) return;
  counts->elements += state.elements;
  counts->saturated += state.saturated;
  counts->underflowed += state.underflowed;
}

// Slots are stored by role: all inputs, all weights, all gradients. Every rank that owns a slice of
// a weight records it, not knowing whether any rank ran the product; the input's record says so.
SHARD8_HOST_DEVICE inline bool Ran(const SlotRecord* records, int slot, int products) {
  const bool is_weight = slot / products == 1;
  return records[slot].ran != 0 && (!is_weight || records[slot - products].ran != 0);
}

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_SLOT_STATE_H_
