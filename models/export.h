// Writing a trained model as a Hugging Face folder.

#ifndef SHARD8_MODELS_EXPORT_H_
#define SHARD8_MODELS_EXPORT_H_

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "fsdp/shard_manager.h"
#include "models/llama_config.h"

namespace shard8::models {

// The contents of the files that go beside the weights, by their paths within the folder.
using ModelFiles = std::map<std::string, std::string>;

// A config.json for FP32 weights. `source` is the folder or the config.json that the model came
// from, or empty. Its config's other keys are kept, and so are a folder's tokenizer files and
// generation config, of up to 256 MiB each. Call this before training, to learn of errors early.
absl::StatusOr<ModelFiles> ReadModelFiles(const LlamaConfig& config,
                                          const std::filesystem::path& source);

// Collective over the manager's mesh, between steps; all ranks get the same error. Rank 0 writes
// `files`, and the master weights as model.safetensors. Weights travel in pieces no larger than a
// parameter.
//
// `folder` appears whole or not at all. What had its name is renamed, never deleted: rank 0 gets
// the new name, and otherwise the result is empty.
absl::StatusOr<std::filesystem::path> ExportModel(Stream& stream, fsdp::ShardManager& shards,
                                                  const ModelFiles& files,
                                                  const std::filesystem::path& folder);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_EXPORT_H_
