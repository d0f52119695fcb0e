// Which of the processor's instructions the kernels use. The choice holds for the whole process.

#ifndef SHARD8_DEVICE_CPU_INSTRUCTION_SET_H_
#define SHARD8_DEVICE_CPU_INSTRUCTION_SET_H_

#include <string>

#include "absl/status/status.h"
#include "device/cpu/amx.h"

namespace shard8::cpu {

// What multiplies BF16 and FP8 operands. With neither field set, they are widened to FP32.
struct Bf16Unit {
  bool dot_products = false;       // Those of AVX-512.
  PairMultiplier tiles = nullptr;  // AMX. It takes precedence.
};

// Chooses, from the processor and SHARD8_MAX_CPU_ISA. Only the first call does anything.
absl::Status ChooseInstructionSet();

Bf16Unit ChosenBf16Unit();

// Whether the processor has AVX-512's BF16 dot products, however slow they are.
bool HasDotProducts();

// Call it after `ChooseInstructionSet`, while no kernel runs.
void SetBf16UnitForTest(Bf16Unit unit);

// As in "AVX2" or "AVX-512 with AMX".
std::string InstructionSetName();

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_INSTRUCTION_SET_H_
