// Plain values that name the tensors of FP8 products, and report on them.

#ifndef SHARD8_FP8_SLOT_H_
#define SHARD8_FP8_SLOT_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "device/dtype.h"
#include "device/id.h"

namespace shard8::fp8 {

// A linear layer that runs in FP8, from 0.
using ProductId = Id<struct ProductTag>;

enum class Role : uint8_t { kInput, kWeight, kGradOutput };
inline constexpr std::array kRoles = {Role::kInput, Role::kWeight, Role::kGradOutput};

constexpr std::string_view Name(Role role) {
  if (role == Role::kInput) return "input";
  return role == Role::kWeight ? "weight" : "grad_output";
}

// One tensor of one product, with its own history and scale.
struct Slot {
  ProductId product;
  Role role = Role::kInput;
};

// How a tensor's amax has suited its scale over the last several updates.
enum class Fit : uint8_t {
  kGood,
  kSaturated,  // Scaled, it stays above 4 times the format's largest value.
  kStarved,    // Scaled, it stays below 16 times the format's smallest normal value.
};

// What a slot saw, on all ranks together, before its latest update.
struct SlotReport {
  Slot slot;
  DType format = DType::kE4M3;
  bool ran = false;  // If not, only `next_scale` has a meaning.
  float amax = 0;
  // The range of the scales that it used, or zeros. Those of blocks count only with
  // `ScalerOptions::statistics`, and only if the block is not all zeros.
  float scale_min = 0;
  float scale_max = 0;
  double saturated = 0;  // Shares of elements, with `ScalerOptions::statistics`.
  double underflowed = 0;
  float next_scale = 0;  // Zero if the next tensor's own values decide.
  Fit fit = Fit::kGood;  // Under every recipe, and without `ScalerOptions::statistics`.
  // With `ScalerOptions::statistics`: 10 log10 of the sum of the squares of the values, over that
  // of the casts' errors. There is none if the casts were exact, or a value was not finite.
  std::optional<double> snr_db = {};
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_SLOT_H_
