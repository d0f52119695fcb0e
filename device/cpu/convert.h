#ifndef SHARD8_DEVICE_CPU_CONVERT_H_
#define SHARD8_DEVICE_CPU_CONVERT_H_

#include <string_view>

#include "device/view.h"

namespace shard8::cpu {

// Widens host memory of any float type to FP32, which is exact.
void Widen(View from, float* to);

// Writes `from + addend` to `to`, rounded to its type. `addend` is empty or has that type.
void Narrow(const float* from, View addend, View to);

// The vector instructions that kernels use on this processor, as in "AVX2".
std::string_view InstructionSet();

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_CONVERT_H_
