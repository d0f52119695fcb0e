// A LoRA adapter as a folder of PEFT's.

#ifndef SHARD8_MODELS_HUGGING_FACE_ADAPTER_H_
#define SHARD8_MODELS_HUGGING_FACE_ADAPTER_H_

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "fsdp/spec.h"
#include "models/lora.h"

namespace shard8::models {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr std::string_view kAdapterPrefix = "base_model.model.";  // Of a tensor's name.

// Adds a folder's adapters to the units, and makes them start from its values. The layers are those
// that have tensors there. A setting or a tensor of anything but plain LoRA is an error.
absl::StatusOr<Lora> AddAdaptersFrom(const std::filesystem::path& folder,
                                     std::vector<fsdp::UnitSpec>& units);

// The text of `kAdapterConfigFile`. `units` are the model's, and `base` is its folder or empty.
std::string AdapterConfigText(const Lora& lora, absl::Span<const fsdp::UnitSpec> units,
                              const std::string& base);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_ADAPTER_H_
