#ifndef SHARD8_DEVICE_CPU_CONVERT_H_
#define SHARD8_DEVICE_CPU_CONVERT_H_

#include <cstdint>

#include "device/matmul.h"
#include "device/view.h"

namespace shard8::cpu {

// Widens host memory of any float type but FP4 to FP32, which is exact.
void Widen(View from, float* to);

// A rectangle of a matrix as it is stored.
struct Block {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t col = 0;
  int64_t cols = 0;
};

// A matrix, and what its elements become on their way into a product.
struct Operand {
  Matrix matrix;
  Scales scales;               // Optional, for FP8 and FP4.
  bool round_to_bf16 = false;  // After scaling.

  ScaleLayout layout() const { return {scales.mode, matrix.rows, matrix.cols}; }
  // Whether every scaled element is a normal BF16 number, as NVFP4's are, or else zero or NaN.
  bool scales_exactly() const { return scales.mode == ScaleMode::kVector16; }
};

// Widens a block to rows that are `stride` floats apart. With scales, it starts where one does. A
// block of FP4 has whole runs of 16.
void WidenBlock(const Operand& from, const Block& block, float* to, int64_t stride);

// For a block of FP8 or MXFP4 that starts where a scale does. Scale `j` of its row `r` goes to
// `to[r + j * stride]`.
void PackScales(const Operand& from, const Block& block, float* to, int64_t stride);

// Highway's bit for the vector instructions that kernels use, such as `HWY_AVX2`.
int64_t VectorTarget();

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_CONVERT_H_
