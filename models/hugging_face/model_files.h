#ifndef SHARD8_MODELS_HUGGING_FACE_MODEL_FILES_H_
#define SHARD8_MODELS_HUGGING_FACE_MODEL_FILES_H_

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "models/hugging_face/quantization.h"
#include "models/llama_config.h"

namespace shard8::models {

// The contents of the files that go beside the weights, by their paths within the folder.
using ModelFiles = std::map<std::string, std::string>;

// A config.json for FP32 weights. `source` is the folder or the config.json that the model came
// from, or empty. Its config's other keys are kept, except for its quantisation, and so are a
// folder's tokenizer files and generation config, of up to 256 MiB each. Call this before training,
// to learn of errors early.
absl::StatusOr<ModelFiles> ReadModelFiles(const LlamaConfig& config,
                                          const std::filesystem::path& source);

// That config.json for weights that are BF16, except for the quantised layers.
absl::StatusOr<std::string> NarrowedConfig(std::string_view config, const LayerChoice& layers);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_MODEL_FILES_H_
