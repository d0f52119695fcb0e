// The fine-grained FP8 format of `transformers` and vLLM: a layer's weight is E4M3, and each block
// of it is multiplied by an element of a second tensor.

#ifndef SHARD8_MODELS_HUGGING_FACE_QUANTIZATION_H_
#define SHARD8_MODELS_HUGGING_FACE_QUANTIZATION_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace shard8::models {

inline constexpr const char* kQuantizationKey = "quantization_config";
inline constexpr std::string_view kScalesSuffix = "_scale_inv";  // After the weight's name.
inline constexpr int64_t kExportBlock = 128;

struct Quantization {
  // Blocks at a weight's edges may be partial.
  std::vector<int64_t> ScalesShape(const std::vector<int64_t>& matrix) const;

  int64_t block_rows = kExportBlock;
  int64_t block_cols = kExportBlock;
  bool e8m0_scales = false;  // Whether a scale that is stored as U8 is a power of two's code.
};

// From the root of a config.json. Nothing if it has no `kQuantizationKey`, and an error if that
// describes another format.
absl::StatusOr<std::optional<Quantization>> ReadQuantization(const nlohmann::json& root);

// The linear layers of a model's blocks, by names such as "model.layers.0.mlp.up_proj".
struct LayerChoice {
  std::set<std::string> quantized;
  std::set<std::string> left_out;
};

// A layer is quantised if it consists of whole blocks, since `transformers` misreads partial ones
// on a CPU. So must the layers that vLLM fuses with it, which cannot differ in type.
LayerChoice ChooseLayers(const std::map<std::string, std::vector<int64_t>>& weight_shapes);

// The value of `kQuantizationKey` for an export.
nlohmann::json QuantizationConfigOf(const LayerChoice& layers);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_QUANTIZATION_H_
