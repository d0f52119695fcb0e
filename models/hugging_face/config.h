#ifndef SHARD8_MODELS_HUGGING_FACE_CONFIG_H_
#define SHARD8_MODELS_HUGGING_FACE_CONFIG_H_

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "models/hugging_face/quantization.h"
#include "models/llama_config.h"

namespace shard8::models {

// Reads the text of a config.json. A setting that would make another model than this one computes,
// such as dropout, is an error; fields that do not affect training are ignored.
absl::StatusOr<LlamaConfig> ParseConfig(std::string_view text);
absl::StatusOr<LlamaConfig> ReadConfig(const std::filesystem::path& path);

// How a folder's config.json says that its weights are stored. Nothing if there is no such file.
absl::StatusOr<std::optional<Quantization>> ReadFolderQuantization(
    const std::filesystem::path& folder);

// As a config.json that `ParseConfig` reads back, and that `transformers` 4 and 5 open.
std::string ConfigText(const LlamaConfig& config);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_CONFIG_H_
