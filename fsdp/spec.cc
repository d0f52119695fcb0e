#include "fsdp/spec.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "device/split_mix.h"

namespace shard8::fsdp {

const fp8::Recipe& ParamSpec::recipe_in(int phase) const {
  if (phase <= 0 || later_recipes.empty()) return recipe;
  return later_recipes[std::min<size_t>(phase, later_recipes.size()) - 1];
}

std::vector<fp8::Recipe> ParamSpec::recipes() const {
  if (!quantized()) return {};
  std::vector<fp8::Recipe> all = later_recipes;
  all.insert(all.begin(), recipe);
  return all;
}

bool UnitSpec::needs_backward() const {
  return inputs > 0 || std::ranges::any_of(params, &ParamSpec::trainable);
}

Initializer Constant(float value) {
  return [value](int64_t /*offset*/, absl::Span<float> values) {
    std::ranges::fill(values, value);
    return absl::OkStatus();
  };
}

Initializer Normal(uint64_t seed, std::string_view name, float stddev) {
  return [key = SeedOfName(seed, name), stddev](int64_t offset, absl::Span<float> values) {
    for (float& value : values) {
      // The Box-Muller transform, on the two halves of one output.
      const uint64_t bits = SplitMix(key, offset++);
      const float above_zero = (static_cast<float>(bits >> 32) + 1) * 0x1p-32F;
      const float turns = static_cast<float>(bits & 0xFFFFFFFFU) * 0x1p-32F;
      value = stddev * std::sqrt(-2 * std::log(above_zero)) *
              std::cos(2 * std::numbers::pi_v<float> * turns);
    }
    return absl::OkStatus();
  };
}

}  // namespace shard8::fsdp
