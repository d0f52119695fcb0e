// How narrow masters and moments stand for floats. GPU kernels and checkpoints use these functions,
// and the CPU's kernels do the same on vectors.
//
// `Encode` rounds up with a probability of the share of the gap that a value has covered, given
// uniform `random` bits. Decoding is exact, and what was decoded survives another encoding whatever
// those bits are. So a checkpoint holds these values as FP32, and loses nothing.

#ifndef SHARD8_FSDP_OPTIM_ENCODING_H_
#define SHARD8_FSDP_OPTIM_ENCODING_H_

#include <cmath>
#include <cstdint>

#include "device/host_device.h"
#include "fp8/rounding.h"

namespace shard8::fsdp {

inline constexpr int64_t kMomentBlock = 256;
// In place of random bits, this rounds to nearest.
inline constexpr uint32_t kHalfway = 0x80000000;

// A magnitude's bits without the last `kDropped`, so that neighbours differ by one. A NaN's must
// not carry into the sign.
template <int kDropped>
SHARD8_HOST_DEVICE uint32_t LevelOf(uint32_t magnitude, uint32_t random) {
  const uint32_t sum = magnitude + (random >> (32 - kDropped));
  return (sum < fp8::kAllButSign ? sum : fp8::kAllButSign) >> kDropped;
}

struct Bf16Code {
  SHARD8_HOST_DEVICE static uint16_t Encode(float value, uint32_t random) {
    return (fp8::ToBits(value) >> 31 << 15) | LevelOf<16>(fp8::MagnitudeBits(value), random);
  }

  // Ties go to even, as in every cast of a weight.
  static uint16_t Nearest(float value) {
    return Encode(value, (0x7FFF + (fp8::ToBits(value) >> 16 & 1)) << 16);
  }

  static float Decode(uint32_t code) { return fp8::FromBits(code << 16); }
};

// The next two give a byte to each value of a block, and a *base* to the block, which follows from
// its largest `fp8::MagnitudeBits`. docs/optimizers.md has the losses for which they were chosen.

// A sign and a number of equal steps. The base is the step's bits.
struct MeanCode {
  static constexpr uint32_t kLargest = 127;

  // A step has 17 significant bits, so its multiples are exact. It is rounded down, so the largest
  // value gets the largest code, from which the same step follows again.
  SHARD8_HOST_DEVICE static uint32_t BaseFor(uint32_t largest) {
    constexpr uint32_t kSmallestNormal = 1 << 23;
    const uint32_t step = fp8::ToBits(fp8::FromBits(largest) / kLargest) & ~kLargest;
    return step > kSmallestNormal ? step : kSmallestNormal;
  }

  SHARD8_HOST_DEVICE static uint8_t Encode(float value, uint32_t base, uint32_t random) {
    const float steps = fabsf(value) / fp8::FromBits(base);
    const auto fixed = static_cast<uint32_t>((steps < kLargest ? steps : kLargest) * 0x1p16F);
    return (fp8::ToBits(value) >> 31 << 7) | (fixed + (random >> 16)) >> 16;
  }

  SHARD8_HOST_DEVICE static float Decode(uint32_t code, uint32_t base) {
    const float magnitude = static_cast<float>(code & kLargest) * fp8::FromBits(base);
    return fp8::FromBits(fp8::ToBits(magnitude) | code >> 7 << 31);
  }
};

// A float with no sign and three bits of mantissa, as a number of levels above the base. Code 0 is
// zero. A value that is too small for the block gets code 1, since AdamW divides by it.
struct SquareCode {
  static constexpr uint32_t kLargest = 255;
  static constexpr int kDropped = 20;

  SHARD8_HOST_DEVICE static uint32_t BaseFor(uint32_t largest) {
    const uint32_t top = LevelOf<kDropped>(largest, ~0U);
    return top > kLargest ? top - kLargest : 0;
  }

  SHARD8_HOST_DEVICE static uint8_t Encode(float value, uint32_t base, uint32_t random) {
    const uint32_t level = LevelOf<kDropped>(fp8::MagnitudeBits(value), random);
    if (level > base) return level - base;
    return level > 0 ? 1 : 0;
  }

  SHARD8_HOST_DEVICE static float Decode(uint32_t code, uint32_t base) {
    return fp8::FromBits(code == 0 ? 0 : (base + code) << kDropped);
  }
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIM_ENCODING_H_
