#ifndef SHARD8_DEVICE_CPU_GEMM_H_
#define SHARD8_DEVICE_CPU_GEMM_H_

#include <cstdint>

#include "device/cpu/convert.h"
#include "device/scratch.h"
#include "device/view.h"

namespace shard8::cpu {

// out = alpha * a x b + addend. `out` and the optional `addend` have one wide type and no gaps.
struct Gemm {
  Operand a;
  Operand b;
  float alpha = 1;
  View addend;
  View out;
};

// Parts of `out` whose sides are multiples of these waste no work.
inline constexpr int64_t kGemmRowGrain = GemmScratch::kStripRows;
inline constexpr int64_t kGemmColGrain = 64;

// Computes a part of `out` on the calling thread. An element's bits do not depend on the part.
//
// Narrow operands are widened as they are packed, so this needs no BF16 instructions. Unless a row
// or block scale rounds them then, their products are exact in FP32, as on a tensor core.
void RunGemm(const Gemm& gemm, const Block& part, float* scratch);

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_GEMM_H_
