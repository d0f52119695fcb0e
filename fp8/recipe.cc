#include "fp8/recipe.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace shard8::fp8 {
namespace {

absl::Status CheckRole(const Recipe& recipe, Role role) {
  const ScaleOptions& options = recipe.options(role);
  if (options.history < 1 || options.history > kMaxHistory) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the FP8 history must be from 1 to %d, not %d", kMaxHistory, options.history));
  }
  if (options.margin < -kMaxMargin || options.margin > kMaxMargin) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the FP8 margin must be from %d to %d, not %d", -kMaxMargin, kMaxMargin, options.margin));
  }
  if (const int headroom = options.max_headroom.value_or(0);
      headroom < 0 || headroom > kMaxHeadroom) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the FP8 max_headroom must be from 0 to %d, not %d", kMaxHeadroom, headroom));
  }
  if (recipe.scale_mode(role) == ScaleMode::kVector32 && !recipe.power_of_two(role)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s stores only exponents, so it needs power_of_two", Name(recipe.scaling)));
  }
  if (recipe.scaling == Scaling::kNvfp4 && recipe.power_of_two(role)) {
    return absl::InvalidArgumentError("nvfp4's scales are E4M3, so it has no power_of_two");
  }
  if (recipe.is_fp4() && options.margin != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has no margin; set it to 0", Name(recipe.scaling)));
  }
  return absl::OkStatus();
}

}  // namespace

const ScaleOptions& Recipe::options(Role role) const {
  if (role == Role::kInput) return input;
  return role == Role::kWeight ? weight : grad_output;
}

DType Recipe::format(Role role) const {
  if (is_fp4()) return DType::kE2M1x2;
  if (role != Role::kGradOutput) return DType::kE4M3;
  return gradient_format.value_or(scale_mode(role) == ScaleMode::kTensor ? DType::kE5M2
                                                                         : DType::kE4M3);
}

ScaleMode Recipe::scale_mode(Role role) const {
  switch (scaling) {
    case Scaling::kRowwise:
      return ScaleMode::kRow;
    case Scaling::kBlockwise:
      return role == Role::kWeight ? ScaleMode::kBlock128 : ScaleMode::kVector128;
    case Scaling::kMxfp8:
    case Scaling::kMxfp4:
      return ScaleMode::kVector32;
    case Scaling::kNvfp4:
      return ScaleMode::kVector16;
    case Scaling::kDelayed:
    case Scaling::kCurrent:
      break;
  }
  return ScaleMode::kTensor;
}

bool Recipe::power_of_two(Role role) const {
  return options(role).power_of_two.value_or(scale_mode(role) != ScaleMode::kTensor &&
                                             scaling != Scaling::kNvfp4);
}

int Recipe::history(Role role) const {
  if (scaling != Scaling::kDelayed || custom != nullptr || !casts(role)) return 0;
  return options(role).most_recent ? 1 : options(role).history;
}

bool Recipe::casts(Role role) const {
  if (role == Role::kInput) return !bf16.forward || !bf16.weight_gradient;
  return !bf16.input_gradient || !(role == Role::kWeight ? bf16.forward : bf16.weight_gradient);
}

absl::Status CheckRecipe(const Recipe& recipe, const Device* device) {
  for (const Role role : kRoles) ABSL_RETURN_IF_ERROR(CheckRole(recipe, role));
  if (recipe.is_fp4() && recipe.gradient_format.has_value()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the gradients of %s are e2m1, so it takes no other format", Name(recipe.scaling)));
  }
  if (!IsFp8(recipe.gradient_format.value_or(DType::kE4M3))) {
    return absl::InvalidArgumentError("the FP8 gradient format must be e5m2 or e4m3");
  }
  if (recipe.fast_accumulation && recipe.scaling == Scaling::kBlockwise) {
    return absl::InvalidArgumentError(
        "blockwise scales each 128 terms of a sum in FP32, so it has no fast_accumulation");
  }
  if (recipe.custom != nullptr && recipe.scaling != Scaling::kDelayed) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a custom recipe replaces the rule of delayed scaling, not of %s", Name(recipe.scaling)));
  }
  if (device != nullptr && !recipe.emulate && recipe.quantizes() &&
      !device->HasProduct(recipe.format(Role::kInput), recipe.scale_mode(Role::kInput))) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s has no native product for the %s recipe; the option \"emulate\" decodes its bytes "
        "for a BF16 product",
        device->description(), Name(recipe.scaling)));
  }
  return absl::OkStatus();
}

}  // namespace shard8::fp8
