// A scalar reference for the recipes, written from their definitions.

#ifndef SHARD8_TESTS_FP8_QUANTIZED_H_
#define SHARD8_TESTS_FP8_QUANTIZED_H_

#include <cstdint>

#include "fp8/recipe.h"
#include "fp8/tensor.h"
#include "tests/support/bench.h"

namespace shard8::testing {

// One orientation of a tensor, with an entry of each for every element.
struct Quantized {
  Floats codes;  // What the bytes decode to.
  Floats inverse_scales;

  Floats Values() const;
};

// What a recipe with its defaults and no history makes of a matrix, for a product along its rows.
Quantized Quantize(const Floats& values, int64_t rows, fp8::Scaling scaling, fp8::Role role);

// The same for the matrix's transpose, padded to 16 columns.
Quantized QuantizeTransposed(Floats values, int64_t rows, fp8::Scaling scaling, fp8::Role role);

Quantized Read(const Bench& bench, const fp8::Tensor& tensor);
Quantized ReadTransposed(const Bench& bench, const fp8::Tensor& tensor);

// Holds a cast of `values` to the reference, and its transpose if it has one.
void ExpectCast(const Bench& bench, const fp8::Tensor& tensor, const Floats& values,
                fp8::Scaling scaling, fp8::Role role, Where where = Where::current());
// The same for the transpose alone.
void ExpectTranspose(const Bench& bench, const fp8::Tensor& tensor, const Floats& values,
                     fp8::Scaling scaling, fp8::Role role, Where where = Where::current());

// Normal values whose size varies by 2^12 along each dimension, so that no two modes agree.
Floats Uneven(int64_t rows, int64_t cols, uint32_t seed);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FP8_QUANTIZED_H_
