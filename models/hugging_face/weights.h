#ifndef SHARD8_MODELS_HUGGING_FACE_WEIGHTS_H_
#define SHARD8_MODELS_HUGGING_FACE_WEIGHTS_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "fsdp/spec.h"

namespace shard8::models {

// Makes every parameter start from the tensor of its name in a Hugging Face folder, which may be
// FP32, BF16 or FP16, or fine-grained FP8 if the folder's config.json says so. The tensors are
// those of model.safetensors, or else of the shards that model.safetensors.index.json lists, or
// else of all *.safetensors. Only headers are read here; each rank then reads just its own slices.
//
// A tensor that is missing, has another shape, or belongs to no parameter is an error, and so is a
// value that is not finite. Tied embeddings may be stored under either name, or under both if the
// two are equal.
absl::Status InitializeFromSafetensors(const std::filesystem::path& folder,
                                       std::vector<fsdp::UnitSpec>& units);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_WEIGHTS_H_
