// A scalar reference for NVFP4 and MXFP4, written from their definitions.

#ifndef SHARD8_TESTS_FP8_FP4_REFERENCE_H_
#define SHARD8_TESTS_FP8_FP4_REFERENCE_H_

#include <cstdint>
#include <vector>

#include "fp8/recipe.h"
#include "fp8/tensor.h"
#include "tests/support/bench.h"

namespace shard8::testing {

// One orientation of a tensor, as it lies in memory.
struct Fp4Matrix {
  // Each code's value times its block's scale.
  Floats BlockScaled() const;
  // The same with NVFP4's scale for the tensor.
  Floats Values() const;

  int64_t rows = 0;
  int64_t cols = 0;
  int64_t block = 0;
  std::vector<uint8_t> bytes;
  std::vector<uint8_t> scales;  // In cuBLASLt's order, with its padding.
  float amax = 0;               // Only NVFP4 has one.

  friend bool operator==(const Fp4Matrix&, const Fp4Matrix&) = default;
};

// What is cast for a tensor's transpose: padded to 16 columns, and transformed if the recipe says.
Floats Fp4Transpose(Floats values, int64_t rows, const fp8::Recipe& recipe, fp8::Role role);

// Rounds to nearest, in blocks along the rows.
Fp4Matrix QuantizeFp4(const Floats& values, int64_t rows, const fp8::Recipe& recipe,
                      fp8::Role role);

Fp4Matrix ReadFp4(const Bench& bench, const fp8::Tensor& tensor, bool transposed);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FP8_FP4_REFERENCE_H_
