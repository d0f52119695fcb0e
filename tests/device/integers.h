#ifndef SHARD8_TESTS_DEVICE_INTEGERS_H_
#define SHARD8_TESTS_DEVICE_INTEGERS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "tests/support/reference.h"

namespace shard8::testing {

// Small integers, whose sums are exact in any order. E5M2 holds every one of them.
inline std::vector<float> Integers(int64_t count, uint32_t seed) {
  std::vector<float> values = Random(count, seed, 2);
  for (float& value : values) value = std::clamp(std::round(value), -8.0F, 8.0F) + 0.0F;
  return values;
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_DEVICE_INTEGERS_H_
