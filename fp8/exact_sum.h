// Not public.

#ifndef SHARD8_FP8_EXACT_SUM_H_
#define SHARD8_FP8_EXACT_SUM_H_

#include <bit>
#include <cmath>
#include <cstdint>

namespace shard8::fp8 {

// A sum of floats that are not negative, kept as integers. So atomics and an all-reduce can add to
// it in any order, with one result. It has room for 2^33 terms.
struct ExactSum {
  static constexpr int kBins = 32;
  static constexpr int kExponentsInBin = 256 / kBins;

  struct Term {
    uint32_t bin;
    uint64_t amount;
  };

  static constexpr Term TermOf(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const uint32_t exponent = bits >> 23 & 255;
    const uint64_t fraction = bits & 0x7FFFFF;
    const uint64_t significand = exponent == 0 ? 2 * fraction : fraction + (1 << 23);
    return {exponent / kExponentsInBin, significand << exponent % kExponentsInBin};
  }

  constexpr void Add(float value) { bins[TermOf(value).bin] += TermOf(value).amount; }
  constexpr void Add(const ExactSum& other) {
    for (int bin = 0; bin < kBins; ++bin) bins[bin] += other.bins[bin];
  }

  // NaN if a term was in the last bin, as those that are not finite are.
  double Total() const {
    double total = 0;
    for (int bin = 0; bin < kBins; ++bin) {
      total += std::ldexp(static_cast<double>(bins[bin]), bin * kExponentsInBin - 150);
    }
    return bins[kBins - 1] == 0 ? total : NAN;
  }

  uint64_t bins[kBins];  // NOLINT(modernize-avoid-c-arrays): device code indexes it.
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_EXACT_SUM_H_
