#ifndef SHARD8_DEVICE_CPU_GEMM_H_
#define SHARD8_DEVICE_CPU_GEMM_H_

#include <cstdint>

#include "absl/status/status.h"
#include "device/cpu/workers.h"
#include "device/matmul.h"
#include "device/stream.h"

namespace shard8::cpu {

// out[m, n] = alpha * a x b + beta * out, on row-major FP32 with row strides.
struct Gemm {
  struct Operand {
    const float* data = nullptr;
    int64_t stride = 0;
    bool transposed = false;
  };

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;
  Operand b;
  float* out = nullptr;
  int64_t out_stride = 0;
  float alpha = 1;
  float beta = 0;
};

// Runs on the calling thread, or on `workers` if given.
absl::Status RunGemm(const Gemm& gemm, Workers* workers = nullptr);

// Narrow operands are widened first. Their products are exact in FP32, so this rounds where a
// tensor core does, and is as fast on a processor with no BF16 instructions.
absl::Status RunMatmul(Stream& stream, const MatmulArgs& args);

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_GEMM_H_
