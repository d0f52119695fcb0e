#ifndef SHARD8_MODELS_HUGGING_FACE_MODEL_FILES_H_
#define SHARD8_MODELS_HUGGING_FACE_MODEL_FILES_H_

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "models/llama_config.h"

namespace shard8::models {

// The contents of the files that go beside the weights, by their paths within the folder.
using ModelFiles = std::map<std::string, std::string>;

// A config.json for FP32 weights. `source` is the folder or the config.json that the model came
// from, or empty. Its config's other keys are kept, and so are a folder's tokenizer files and
// generation config, of up to 256 MiB each. Call this before training, to learn of errors early.
absl::StatusOr<ModelFiles> ReadModelFiles(const LlamaConfig& config,
                                          const std::filesystem::path& source);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_MODEL_FILES_H_
