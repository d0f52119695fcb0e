#include "models/hugging_face/quantization.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "device/view.h"
#include "io/json.h"
#include "models/hugging_face/config_fields.h"
#include "models/llama_spec.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

using config_fields::Find;
using config_fields::Invalid;
using config_fields::Show;
using config_fields::ToInteger;
using nlohmann::json;

// Errors begin with a key.
absl::StatusOr<Quantization> ReadFp8Settings(const json& settings) {
  if (Find(settings, "quant_method") == nullptr) return Invalid("quant_method is missing");
  for (const auto& [key, supported] :
       {std::pair("quant_method", "fp8"), {"fmt", "e4m3"}, {"activation_scheme", "dynamic"}}) {
    if (const json* value = Find(settings, key); value != nullptr && *value != supported) {
      return Invalid(key, " is ", Show(*value), ", not \"", supported, "\"");
    }
  }
  const json* block = Find(settings, "weight_block_size");
  if (block == nullptr) return Invalid("weight_block_size is missing");
  if (!block->is_array() || block->size() != 2) {
    return Invalid("weight_block_size must be an array of two sizes");
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t rows, ToInteger(block->front(), "weight_block_size"));
  ABSL_ASSIGN_OR_RETURN(const int64_t cols, ToInteger(block->back(), "weight_block_size"));
  if (std::min(rows, cols) < 1) return Invalid("weight_block_size must be positive");
  return Quantization{rows, cols, io::Member(settings, "scale_fmt") == "ue8m0"};
}

// The same for all layers that vLLM fuses into one.
std::string FusedNameOf(std::string_view layer) {
  const size_t last = layer.rfind('.') + 1;
  std::string_view part = layer.substr(last);
  if (std::ranges::count(kQkvLayers, part) > 0) part = kQkvLayers.front();
  if (std::ranges::count(kGateAndUpLayers, part) > 0) part = kGateAndUpLayers.front();
  return absl::StrCat(layer.substr(0, last), part);
}

}  // namespace

std::vector<int64_t> Quantization::ScalesShape(const std::vector<int64_t>& matrix) const {
  return {CeilDiv(matrix[0], block_rows), CeilDiv(matrix[1], block_cols)};
}

absl::StatusOr<std::optional<Quantization>> ReadQuantization(const json& root) {
  const json* settings = Find(root, kQuantizationKey);
  if (settings == nullptr) return std::nullopt;
  if (!settings->is_object()) {
    return Invalid(kQuantizationKey, " must be an object, not ", Show(*settings));
  }
  const absl::StatusOr<Quantization> quantization = ReadFp8Settings(*settings);
  if (quantization.ok()) return *quantization;
  return Invalid(kQuantizationKey, ".", quantization.status().message(),
                 "; of quantised models only fine-grained FP8 is supported, so use the model's "
                 "unquantised folder");
}

LayerChoice ChooseLayers(const std::map<std::string, std::vector<int64_t>>& weight_shapes) {
  std::vector<std::string_view> layers;
  std::set<std::string> with_partial_blocks;
  for (const auto& [name, shape] : weight_shapes) {
    if (shape.size() != 2 || !name.ends_with("_proj.weight")) continue;
    const std::string_view layer = layers.emplace_back(absl::StripSuffix(name, ".weight"));
    if (shape[0] % kExportBlock != 0 || shape[1] % kExportBlock != 0) {
      with_partial_blocks.insert(FusedNameOf(layer));
    }
  }
  LayerChoice choice;
  for (const std::string_view layer : layers) {
    (with_partial_blocks.contains(FusedNameOf(layer)) ? choice.left_out : choice.quantized)
        .emplace(layer);
  }
  return choice;
}

json QuantizationConfigOf(const LayerChoice& layers) {
  json left_out = layers.left_out;
  left_out.push_back("lm_head");  // A tied head has no tensor, but is a linear layer all the same.
  return {{"quant_method", "fp8"},
          {"fmt", "e4m3"},
          {"activation_scheme", "dynamic"},
          {"weight_block_size", {kExportBlock, kExportBlock}},
          {"modules_to_not_convert", left_out},  // For `transformers`.
          {"ignored_layers", left_out}};         // For vLLM.
}

}  // namespace shard8::models
