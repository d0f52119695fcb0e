#include "tests/support/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

namespace shard8::testing {
namespace {

struct Format {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest;  // The code of the largest finite value.

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
};

Format FormatOf(DType dtype) {
  if (dtype == DType::kE4M3) return {4, 3, 0x7E};
  if (dtype == DType::kE5M2) return {5, 2, 0x7B};
  return dtype == DType::kF16 ? Format{5, 10, 0x7BFF} : Format{8, 7, 0x7F7F};
}

// `ldexp` is slow enough to matter to the simulated GPU.
double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// Most of a sanitized simulation would be this loop.
__attribute__((no_sanitize("address", "undefined"))) float Dot(const float* a, const float* b,
                                                               int64_t b_stride, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<double>(a[i]) * b[i * b_stride];
  return static_cast<float>(sum);
}

}  // namespace

uint32_t Encode(DType dtype, float value) {
  if (dtype == DType::kF32) return std::bit_cast<uint32_t>(value);
  const Format format = FormatOf(dtype);
  if (std::isnan(value)) return format.sign() - 1;
  const double magnitude = std::min(std::abs(static_cast<double>(value)), 1e39);
  const int exponent = std::max(magnitude == 0 ? -999 : std::ilogb(magnitude), 1 - format.bias());
  const auto steps = static_cast<uint32_t>(
      std::nearbyint(magnitude * PowerOfTwo(format.mantissa_bits - exponent)));
  const uint32_t code = ((exponent + format.bias() - 1) << format.mantissa_bits) + steps;
  return std::min(code, format.largest + (IsFp8(dtype) ? 0 : 1)) |
         (std::signbit(value) ? format.sign() : 0);
}

float Decode(DType dtype, uint32_t code) {
  if (dtype == DType::kF32) return std::bit_cast<float>(code);
  const Format format = FormatOf(dtype);
  const uint32_t magnitude = code & (format.sign() - 1);
  const auto exponent = static_cast<int>(magnitude >> format.mantissa_bits);
  const uint32_t one = 1U << format.mantissa_bits;
  const uint32_t steps = magnitude % one + (exponent == 0 ? 0 : one);
  auto value = static_cast<float>(
      steps * PowerOfTwo(std::max(exponent, 1) - format.bias() - format.mantissa_bits));
  if (magnitude > format.largest) value = magnitude % one == 0 ? INFINITY : NAN;
  return magnitude == code ? value : -value;
}

std::vector<float> Round(DType dtype, std::vector<float> values) {
  for (float& value : values) value = Round(dtype, value);
  return values;
}

std::vector<float> Random(int64_t count, uint32_t seed, float stddev) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, stddev);
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

std::vector<float> Scaled(std::vector<float> values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

std::vector<float> Transposed(const std::vector<float>& matrix, int64_t rows, int64_t cols) {
  std::vector<float> result(matrix.size());
  for (int64_t i = 0; i < rows * cols; ++i) result[i % cols * rows + i / cols] = matrix[i];
  return result;
}

std::vector<float> Product(const std::vector<float>& a, const std::vector<float>& b, int64_t k) {
  const int64_t n = std::ssize(b) / k;
  std::vector<float> result(std::ssize(a) / k * n);
  for (int64_t row = 0; row < std::ssize(a) / k; ++row) {
    for (int64_t col = 0; col < n; ++col) {
      result[row * n + col] = Dot(&a[row * k], &b[col], n, k);
    }
  }
  return result;
}

}  // namespace shard8::testing
