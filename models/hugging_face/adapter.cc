#include "models/hugging_face/adapter.h"

#include <cmath>
#include <memory>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/strip.h"
#include "device/within.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "models/hugging_face/config_fields.h"
#include "models/hugging_face/weight_reader.h"
#include "models/llama_spec.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

using config_fields::Invalid;
using config_fields::kMaxConfigBytes;
using config_fields::Read;
using nlohmann::json;

// PEFT's settings that change what an adapter computes, with the values under which they do not.
// The other ways to initialise one also change the base's weights.
constexpr std::string_view kNeutralValues = R"({
    "peft_type": ["LORA"],
    "bias": ["none"],
    "lora_bias": [false],
    "use_dora": [false],
    "use_qalora": [false],
    "fan_in_fan_out": [false],
    "init_lora_weights": [true, false, "gaussian", "eva", "orthogonal"],
    "rank_pattern": [{}],
    "alpha_pattern": [{}],
    "modules_to_save": [[]],
    "target_parameters": [[]],
    "layer_replication": [[]],
    "trainable_token_indices": [[]],
    "alora_invocation_tokens": [[]],
    "arrow_config": [],
    "kasa_config": [],
    "monteclora_config": [],
    "use_bdlora": []})";

absl::StatusOr<Lora> ReadSettings(const json& root) {
  ABSL_RETURN_IF_ERROR(config_fields::RefuseUnless(root, json::parse(kNeutralValues)));
  Lora lora = {.rank = 8, .alpha = 8};
  bool divides_by_root = false;
  ABSL_RETURN_IF_ERROR(Read(root, "r", lora.rank));
  ABSL_RETURN_IF_ERROR(Read(root, "lora_alpha", lora.alpha));
  ABSL_RETURN_IF_ERROR(Read(root, "use_rslora", divides_by_root));
  if (lora.rank < 1 || lora.rank > kMaxLoraRank) {
    return Invalid("r must be from 1 to ", kMaxLoraRank, ", not ", lora.rank);
  }
  if (lora.alpha < 1 / kMaxLoraAlpha || lora.alpha > kMaxLoraAlpha) {
    return Invalid("lora_alpha must be from ", 1 / kMaxLoraAlpha, " to ", kMaxLoraAlpha, ", not ",
                   lora.alpha);
  }
  if (divides_by_root) lora.alpha *= std::sqrt(static_cast<double>(lora.rank));
  return lora;
}

}  // namespace

absl::StatusOr<Lora> AddAdaptersFrom(const std::filesystem::path& folder,
                                     std::vector<fsdp::UnitSpec>& units) {
  const std::filesystem::path config = folder / kAdapterConfigFile;
  ABSL_ASSIGN_OR_RETURN(const json root, io::ReadJsonObject(config, kMaxConfigBytes));
  absl::StatusOr<Lora> lora = ReadSettings(root);
  if (!lora.ok()) return Within(config.string(), lora.status());
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const io::InputFile> file,
                        io::InputFile::Open(folder / kAdapterWeightsFile));
  ABSL_ASSIGN_OR_RETURN(io::SafetensorsHeader header, io::ReadSafetensorsHeader(*file));
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> layers, FindLayers(units, {"all-linear"}));
  for (const auto& [name, tensor] : header.tensors) {
    const std::string layer(IsAdapter(name) ? LayerOf(absl::StripPrefix(name, kAdapterPrefix))
                                            : "");
    if (!name.starts_with(kAdapterPrefix) || !layers.contains(layer)) {
      return BadTensor(file->name(), name, "is no LoRA matrix of a linear layer in the blocks");
    }
    lora->layers.insert(layer);
  }
  if (lora->layers.empty()) return Invalid(file->name(), " has no tensors");
  AddAdapters(*lora, /*seed=*/0, units);
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      if (!IsAdapter(param.name)) continue;
      const std::string name = absl::StrCat(kAdapterPrefix, param.name);
      const auto stored = header.tensors.find(name);
      if (stored == header.tensors.end()) return BadTensor(file->name(), name, "is missing");
      ABSL_ASSIGN_OR_RETURN(param.init,
                            ReaderOf({{name, file, stored->second}}, param.shape, std::nullopt));
    }
  }
  return lora;
}

std::string AdapterConfigText(const Lora& lora, absl::Span<const fsdp::UnitSpec> units,
                              const std::string& base) {
  // Servers expect short names, which serve unless the blocks differ in their adapters.
  std::set<std::string> kinds;
  for (const std::string& layer : lora.layers) kinds.insert(layer.substr(layer.rfind('.') + 1));
  const bool are_enough = FindLayers(units, std::vector(kinds.begin(), kinds.end()))
                              .value_or(std::set<std::string>()) == lora.layers;
  const auto whole_alpha = static_cast<int64_t>(lora.alpha);
  const json root = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base.empty() ? json() : json(base)},
      {"r", lora.rank},
      {"lora_alpha",
       static_cast<double>(whole_alpha) == lora.alpha ? json(whole_alpha) : json(lora.alpha)},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"target_modules", are_enough ? kinds : lora.layers},
      {"inference_mode", true}};
  return root.dump(2, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace) + "\n";
}

}  // namespace shard8::models
