// Slow scalar arithmetic, written from the definitions and sharing nothing with the library.

#ifndef SHARD8_TESTS_SUPPORT_REFERENCE_H_
#define SHARD8_TESTS_SUPPORT_REFERENCE_H_

#include <cstdint>
#include <vector>

#include "device/dtype.h"

namespace shard8::testing {

// Round to nearest even. FP8 saturates; the other types overflow to infinity.
uint32_t Encode(DType dtype, float value);
float Decode(DType dtype, uint32_t code);

inline float Round(DType dtype, float value) { return Decode(dtype, Encode(dtype, value)); }
std::vector<float> Round(DType dtype, std::vector<float> values);

// Seeded normal values.
std::vector<float> Random(int64_t count, uint32_t seed, float stddev = 1);

std::vector<float> Scaled(std::vector<float> values, float factor);
std::vector<float> Transposed(const std::vector<float>& matrix, int64_t rows, int64_t cols);

// a [m, k] x b [k, n], summed in FP64.
std::vector<float> Product(const std::vector<float>& a, const std::vector<float>& b, int64_t k);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_REFERENCE_H_
