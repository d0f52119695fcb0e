#include "tests/cuda_sim/tensor_cores.h"

#include <bit>
#include <numeric>

namespace shard8::sim {
namespace {

constexpr int kTerms = 32;
constexpr int kKeptBits = 13;
constexpr int kFractionBits = 23;
constexpr int32_t kExponent = 0xFF << kFractionBits;
constexpr int32_t kKept = -(1 << (kFractionBits - kKeptBits));

}  // namespace

// Most of a simulated FP8 step is this loop, so it is written for the vectoriser.
__attribute__((no_sanitize("address", "undefined"))) float ReducedPrecisionDot(const float* a,
                                                                               const float* b,
                                                                               int64_t count) {
  float sum = 0;
  for (int64_t first = 0; first < count; first += kTerms) {
    float products[kTerms] = {};  // Each is exact in FP32.
    const int64_t terms = count - first < kTerms ? count - first : kTerms;
    for (int i = 0; i < terms; ++i) products[i] = a[first + i] * b[first + i];
    int32_t largest = __builtin_bit_cast(int32_t, sum) & kExponent;
    for (const float product : products) {
      const int32_t exponent = __builtin_bit_cast(int32_t, product) & kExponent;
      largest = exponent > largest ? exponent : largest;
    }
    if (largest == 0 || largest == kExponent) {  // Nothing but zeros, or not finite.
      for (const float product : products) sum += product;
      continue;
    }
    const auto unit = std::bit_cast<float>(largest - (kKeptBits << kFractionBits));
    const float inverse = 1 / unit;
    auto units = static_cast<int32_t>(sum * inverse);
    for (const float product : products) units += static_cast<int32_t>(product * inverse);
    sum = std::bit_cast<float>(std::bit_cast<int32_t>(static_cast<float>(units) * unit) & kKept);
  }
  return sum;
}

float FullPrecisionDot(const float* a, const float* b, int64_t count) {
  return static_cast<float>(std::inner_product(a, a + count, b, 0.0));
}

}  // namespace shard8::sim
