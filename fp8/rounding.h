// Not public. The arithmetic of casts that all back ends share.

#ifndef SHARD8_FP8_ROUNDING_H_
#define SHARD8_FP8_ROUNDING_H_

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "device/host_device.h"
#include "device/scales.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

inline constexpr uint32_t kExponentBits = 0x7F800000;
inline constexpr uint32_t kAllButSign = 0x7FFFFFFF;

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

SHARD8_HOST_DEVICE inline uint32_t MagnitudeBits(float value) {
  return ToBits(value) & kAllButSign;
}

SHARD8_HOST_DEVICE inline uint32_t Larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

SHARD8_HOST_DEVICE inline bool IsFinite(uint32_t amax) { return amax < kExponentBits; }

// Whether an amax enters a history. Zero says nothing about the range, and an infinity would freeze
// the scale for the length of the history.
SHARD8_HOST_DEVICE inline bool IsUsable(uint32_t amax) { return amax != 0 && IsFinite(amax); }

// Whether a scale from outside is one that a rule could have given.
inline bool IsScale(float scale) { return scale >= FLT_MIN && scale <= FLT_MAX; }

// Scaled magnitudes above this count as saturated. An amax times its own scale can round to one
// step above the format's largest value, which loses nothing.
SHARD8_HOST_DEVICE inline float SaturationThreshold(float max_value) {
  return FromBits(ToBits(max_value) + 1);
}

// The code of the smallest power of two that is at least `magnitude`, or else of the largest.
SHARD8_HOST_DEVICE inline uint32_t CeilE8M0(float magnitude) {
  const uint32_t bits = MagnitudeBits(magnitude);
  if (bits > kExponentBits) return 255;
  if (bits <= 1U << 22) return 0;
  const uint32_t code = (bits + 0x7FFFFF) >> 23;
  return code < 254 ? code : 254;
}

// Gives the scale that takes an amax to `limit`.
struct ScaleRule {
  enum Rounding : uint8_t { kExact, kPowerOfTwo, kE8M0 };

  SHARD8_HOST_DEVICE float For(uint32_t amax) const {
    if (rounding == kE8M0) {
      const uint32_t inverse = CeilE8M0(FromBits(amax) * (1 / limit));
      return FromE8M0(inverse == 255 ? 255 : 254 - inverse);
    }
    if (!IsUsable(amax)) return 1;
    float scale = limit / FromBits(amax);
    if (scale > FLT_MAX) scale = FLT_MAX;
    if (scale < FLT_MIN) scale = FLT_MIN;
    return rounding == kExact ? scale : FromBits(ToBits(scale) & kExponentBits);
  }

  float limit = 0;
  Rounding rounding = kExact;
};

// Stores the inverse of the scale of an element's block.
SHARD8_HOST_DEVICE inline void WriteScale(const ScaleLayout& layout, void* scales, int64_t row,
                                          int64_t col, float scale) {
  const int64_t index = layout.Index(row, col);
  if (layout.mode == ScaleMode::kVector32) {
    const uint32_t code = ToBits(scale) >> 23;
    static_cast<uint8_t*>(scales)[index] = code == 255 ? 255 : 254 - code;
  } else {
    static_cast<float*>(scales)[index] = 1 / scale;
  }
}

// Stochastic rounding. An element's random number depends only on the key and its index.
struct Dither {
  // MurmurHash3's finalising constants.
  static constexpr uint32_t kFirstFactor = 0x85EBCA6B;
  static constexpr uint32_t kSecondFactor = 0xC2B2AE35;

  static Dither WithKey(uint64_t key) {
    return {
        .on = true, .offset = static_cast<uint32_t>(key), .mask = static_cast<uint32_t>(key >> 32)};
  }

  SHARD8_HOST_DEVICE static uint32_t Mix(uint32_t bits) {
    bits = (bits ^ (bits >> 16)) * kFirstFactor;
    bits = (bits ^ (bits >> 13)) * kSecondFactor;
    return bits ^ (bits >> 16);
  }

  SHARD8_HOST_DEVICE uint32_t Random(int64_t index) const {
    return Mix(Mix(static_cast<uint32_t>(index) + offset) ^ mask);
  }

  // The gap between a format's values is this times their power of two, or times `MinNormal`.
  static constexpr float Epsilon(DType format) {
    if (IsFp4(format)) return 0.5F;
    return format == DType::kE4M3 ? 0.125F : 0.25F;
  }
  static constexpr float MinNormal(DType format) {
    if (IsFp4(format)) return 1;
    return format == DType::kE4M3 ? 0x1p-6F : 0x1p-14F;
  }
  SHARD8_HOST_DEVICE static float GapAt(float magnitude, DType format) {
    return FromBits(Larger(ToBits(magnitude) & kExponentBits, ToBits(MinNormal(format)))) *
           Epsilon(format);
  }

  // One of the two values of `format` around `value`, the nearer one the likelier.
  SHARD8_HOST_DEVICE float Round(float value, int64_t index, DType format) const {
    const float magnitude = fabsf(value);
    if (!(magnitude < MaxValue(format))) return value;
    const float gap = GapAt(magnitude, format);
    const float gaps = magnitude * FromBits((254U << 23) - ToBits(gap));
    const float below = floorf(gaps);
    const bool up = static_cast<float>(Random(index) >> 8) * 0x1p-24F < gaps - below;
    return copysignf((up ? below + 1 : below) * gap, value);
  }

  bool on = false;
  uint32_t offset = 0;  // With `mask`, the key.
  uint32_t mask = 0;
};

// The value of `format` that is nearest, ties to even. Larger magnitudes, and NaN, saturate.
SHARD8_HOST_DEVICE inline float NearestValue(float magnitude, DType format) {
  const float clamped = magnitude < MaxValue(format) ? magnitude : MaxValue(format);
  const float large = Dither::GapAt(clamped, format) * 0x1p23F;  // Its last place is the gap.
  return clamped + large - large;
}

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_ROUNDING_H_
