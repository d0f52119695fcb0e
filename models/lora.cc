#include "models/lora.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "device/split_mix.h"
#include "models/llama_spec.h"

namespace shard8::models {
namespace {

fsdp::Initializer Uniform(uint64_t seed, std::string_view name, float bound) {
  return [key = SeedOfName(seed, name), bound](int64_t offset, absl::Span<float> values) {
    for (float& value : values) {
      value = bound * (static_cast<float>(SplitMix(key, offset++) >> 40) * 0x1p-23F - 1);
    }
    return absl::OkStatus();
  };
}

}  // namespace

std::string_view LayerOf(std::string_view weight) {
  const std::string_view name = absl::StripSuffix(weight, ".weight");
  return IsAdapter(weight) ? name.substr(0, name.rfind('.')) : name;
}

bool IsAdapter(std::string_view param_name) {
  return param_name.ends_with(kLoraA) || param_name.ends_with(kLoraB);
}

absl::StatusOr<std::set<std::string>> FindLayers(absl::Span<const fsdp::UnitSpec> units,
                                                 absl::Span<const std::string> targets) {
  std::set<std::string> layers;
  for (const std::string& target : targets) {
    const std::string ending = "." + target;
    bool found = false;
    for (const fsdp::UnitSpec& unit : units) {
      for (const fsdp::ParamSpec& param : unit.params) {
        const std::string_view layer = LayerOf(param.name);
        if (param.group != kMatrixGroup ||
            (target != "all-linear" && layer != target && !layer.ends_with(ending))) {
          continue;
        }
        layers.emplace(layer);
        found = true;
      }
    }
    if (found) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("\"", target, "\" names no linear layer of the blocks. Those are q_proj, ",
                     "k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj"));
  }
  return layers;
}

void AddAdapters(const Lora& lora, uint64_t seed, std::vector<fsdp::UnitSpec>& units) {
  const DType dtype = ActivationTypeOf(units);
  for (fsdp::UnitSpec& unit : units) {
    for (size_t i = 0, count = unit.params.size(); i < count; ++i) {
      const std::string layer(LayerOf(unit.params[i].name));
      if (!lora.layers.contains(layer)) continue;
      const int64_t out = unit.params[i].shape[0], in = unit.params[i].shape[1];
      const std::string a = absl::StrCat(layer, ".", kLoraA);
      unit.params.push_back({.name = a,
                             .shape = {lora.rank, in},
                             .dtype = dtype,
                             .group = kAdapterGroup,
                             .init = Uniform(seed, a, 1 / std::sqrt(static_cast<float>(in)))});
      unit.params.push_back({.name = absl::StrCat(layer, ".", kLoraB),
                             .shape = {out, lora.rank},
                             .dtype = dtype,
                             .group = kAdapterGroup,
                             .init = fsdp::Constant(0)});
    }
  }
}

}  // namespace shard8::models
