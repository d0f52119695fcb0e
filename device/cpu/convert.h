#ifndef SHARD8_DEVICE_CPU_CONVERT_H_
#define SHARD8_DEVICE_CPU_CONVERT_H_

#include <cstdint>
#include <string_view>

#include "device/matmul.h"
#include "device/view.h"

namespace shard8::cpu {

// Widens host memory of any float type to FP32, which is exact.
void Widen(View from, float* to);

// Widens rows [begin, end) of an FP8 matrix, times their scales, to their places in `to`.
void WidenScaled(const Matrix& from, Scales scales, bool round_to_bf16, int64_t begin, int64_t end,
                 float* to);

// Writes `from + addend` to `to`, rounded to its type. `addend` is empty or has that type.
void Narrow(const float* from, View addend, View to);

// The vector instructions that kernels use on this processor, as in "AVX2".
std::string_view InstructionSet();

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_CONVERT_H_
