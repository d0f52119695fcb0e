#ifndef SHARD8_DEVICE_CPU_GEMM_H_
#define SHARD8_DEVICE_CPU_GEMM_H_

#include <cstdint>

#include "absl/status/status.h"
#include "device/cpu/convert.h"
#include "device/cpu/instruction_set.h"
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
  // With a unit, the operands are packed as pairs of BF16 terms. Unless they scale exactly, their
  // scales then multiply partial sums, since the unit would flush a subnormal term to zero. Without
  // a unit, the operands are widened to FP32 and scaled as they are packed.
  Bf16Unit unit;

  bool pairs() const { return unit.dot_products || unit.tiles != nullptr; }
};

// Parts of `out` are best cut at multiples of these. In a part that is narrower than one of its
// steps, AMX still multiplies the whole step, but only the part's operands are packed.
int64_t GemmRowGrain(const Gemm& gemm);
inline constexpr int64_t kGemmColGrain = 64;

// Computes a part of `out` on the calling thread. An element's bits do not depend on the part.
absl::Status RunGemm(const Gemm& gemm, const Block& part, float* scratch);

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_GEMM_H_
