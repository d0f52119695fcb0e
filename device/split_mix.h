#ifndef SHARD8_DEVICE_SPLIT_MIX_H_
#define SHARD8_DEVICE_SPLIT_MIX_H_

#include <cstdint>
#include <string_view>

namespace shard8 {

// Output number `counter` of the SplitMix64 generator with this seed. Any output can be computed
// alone, so random values do not depend on who asks for which.
constexpr uint64_t SplitMix(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

// A seed of its own for each name.
constexpr uint64_t SeedOfName(uint64_t seed, std::string_view name) {
  uint64_t key = SplitMix(seed, 0);
  for (const char letter : name) key = SplitMix(key, static_cast<uint8_t>(letter));
  return key;
}

}  // namespace shard8

#endif  // SHARD8_DEVICE_SPLIT_MIX_H_
