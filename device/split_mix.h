#ifndef SHARD8_DEVICE_SPLIT_MIX_H_
#define SHARD8_DEVICE_SPLIT_MIX_H_

#include <cstdint>

namespace shard8 {

// Output number `counter` of the SplitMix64 generator with this seed. Any output can be computed
// alone, so random values do not depend on who asks for which.
constexpr uint64_t SplitMix(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

}  // namespace shard8

#endif  // SHARD8_DEVICE_SPLIT_MIX_H_
