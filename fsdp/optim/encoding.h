// Narrow masters and moments, as arithmetic on the bits of floats. GPU kernels and checkpoints use
// these functions, and the CPU's kernels do the same on vectors.

#ifndef SHARD8_FSDP_OPTIM_ENCODING_H_
#define SHARD8_FSDP_OPTIM_ENCODING_H_

#include <cstdint>

#include "device/host_device.h"

namespace shard8::fsdp {

inline constexpr int64_t kMomentBlock = 256;
inline constexpr uint32_t kMagnitudeBits = 0x7FFFFFFF;

// The floats that have only the first `kMantissa` bits of their mantissa. The *level* of such a
// float is its magnitude's bits without the dropped ones, so neighbours have neighbouring levels.
template <int kMantissa>
struct ShortFloat {
  static constexpr int kDropped = 23 - kMantissa;

  // Rounds up with a probability of the share of the gap that the value has covered.
  SHARD8_HOST_DEVICE static uint32_t RoundAtRandom(uint32_t bits, uint32_t random) {
    return AddAndTruncate(bits, random >> (32 - kDropped));
  }

  // Ties go to the even level.
  static uint32_t RoundToNearest(uint32_t bits) {
    return AddAndTruncate(bits, (1U << (kDropped - 1)) - 1 + (Level(bits) & 1));
  }

  SHARD8_HOST_DEVICE static uint32_t Level(uint32_t bits) {
    return (bits & kMagnitudeBits) >> kDropped;
  }

 private:
  // A NaN's magnitude must not carry into the sign.
  SHARD8_HOST_DEVICE static uint32_t AddAndTruncate(uint32_t bits, uint32_t addend) {
    const uint32_t sum = (bits & kMagnitudeBits) + addend;
    return (bits & ~kMagnitudeBits) |
           ((sum < kMagnitudeBits ? sum : kMagnitudeBits) >> kDropped << kDropped);
  }
};

using Bf16Code = ShortFloat<7>;

// Eight bits for each of a block of short floats. A code counts levels from the block's *base*,
// which puts the largest value at the largest code. Code 0 is zero.
//
// Decoding is exact, and encoding what was decoded gives the same codes. So a checkpoint holds
// these as FP32 and loses nothing.
template <int kMantissa, bool kIsSigned>
struct BlockCode : ShortFloat<kMantissa> {
  static constexpr bool kSigned = kIsSigned;
  static constexpr uint32_t kLargest = kSigned ? 127 : 255;

  SHARD8_HOST_DEVICE static uint32_t BaseFor(uint32_t largest_level) {
    return largest_level > kLargest ? largest_level - kLargest : 0;
  }

  // For a value that is rounded already. One that is too small for the block becomes zero if it is
  // signed. If not, it becomes the smallest code, since AdamW divides by it.
  SHARD8_HOST_DEVICE static uint8_t Encode(uint32_t bits, uint32_t base) {
    const uint32_t level = BlockCode::Level(bits);
    const uint32_t smallest = !kSigned && level > 0 ? 1 : 0;
    return (level > base ? level - base : smallest) | (kSigned ? bits >> 31 << 7 : 0);
  }

  SHARD8_HOST_DEVICE static uint32_t Decode(uint32_t code, uint32_t base) {
    const uint32_t above = code & kLargest;
    return (above == 0 ? 0 : (base + above) << BlockCode::kDropped) |
           (kSigned ? code >> 7 << 31 : 0);
  }
};

// docs/optimizers.md has the losses for which these widths were chosen.
using MeanCode = BlockCode<3, true>;
using SquareCode = BlockCode<3, false>;

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIM_ENCODING_H_
