// The operands of BF16 instructions: 32-bit words that each hold two terms of a sum. Words are
// stored as floats, so that the code which packs FP32 operands moves them too.

#ifndef SHARD8_DEVICE_CPU_PAIRS_H_
#define SHARD8_DEVICE_CPU_PAIRS_H_

#include <cstdint>

#include "device/cpu/convert.h"

namespace shard8::cpu {

// Pairs each two columns of a block of BF16, FP8 or FP4, into rows that are `stride` words apart.
// An odd one out is paired with zero. Every FP8 or FP4 value is a normal BF16 number, or is not
// finite. Scales are applied only if the operand `scales_exactly`.
void PairColumns(const Operand& from, const Block& block, float* to, int64_t stride);

// The same for each two rows, and only for BF16.
void PairRows(const Matrix& from, const Block& block, float* to, int64_t stride);

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_PAIRS_H_
