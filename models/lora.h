#ifndef SHARD8_MODELS_LORA_H_
#define SHARD8_MODELS_LORA_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fsdp/spec.h"

namespace shard8::models {

inline constexpr int kMaxLoraRank = 4096;
inline constexpr double kMaxLoraAlpha = 1e6;

// Each of `layers` computes W x + (alpha / rank) B A x, where only A and B train.
struct Lora {
  int64_t rank = 0;
  double alpha = 0;
  std::set<std::string> layers;  // As in "model.layers.0.self_attn.q_proj".

  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
};

// The blocks' linear layers that the targets name. As in PEFT, a target is a layer's name or its
// end after a dot, or "all-linear". One that names no layer is an error.
absl::StatusOr<std::set<std::string>> FindLayers(absl::Span<const fsdp::UnitSpec> units,
                                                 absl::Span<const std::string> targets);

// Adds each A and B to its layer's unit. They start as PEFT's do: A uniform, and B zero. The caller
// freezes the rest.
void AddAdapters(const Lora& lora, uint64_t seed, std::vector<fsdp::UnitSpec>& units);

bool IsAdapter(std::string_view param_name);

// A linear layer's name, from that of its weight or of its adapter's A or B.
std::string_view LayerOf(std::string_view weight);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LORA_H_
