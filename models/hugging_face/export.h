// Writing a trained model as a Hugging Face folder.

#ifndef SHARD8_MODELS_HUGGING_FACE_EXPORT_H_
#define SHARD8_MODELS_HUGGING_FACE_EXPORT_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "device/arena.h"
#include "fsdp/shard_manager.h"
#include "models/hugging_face/model_files.h"

namespace shard8::models {

// Collective over the manager's mesh, between steps; all ranks get the same error. Rank 0 writes
// `files`, and the master weights as model.safetensors. Weights travel in pieces no larger than a
// parameter. One that is not finite is an error. Any LoRA adapters are merged into their layers'
// weights, in FP32.
//
// `dtype` is FP32, BF16, or E4M3 for fine-grained FP8 in the layers that `ChooseLayers` takes and
// BF16 elsewhere. The config.json among `files` is adjusted to say so.
//
// `folder` appears whole or not at all. What had its name is renamed, never deleted: rank 0 gets
// the new name, and otherwise the result is empty.
absl::StatusOr<std::filesystem::path> ExportModel(Stream& stream, fsdp::ShardManager& shards,
                                                  const ModelFiles& files,
                                                  const std::filesystem::path& folder,
                                                  DType dtype = DType::kF32, float lora_scale = 1);

// The same for the adapters alone, in FP32, with a `config` from `AdapterConfigText`.
absl::StatusOr<std::filesystem::path> ExportAdapter(Stream& stream, fsdp::ShardManager& shards,
                                                    const std::string& config,
                                                    const std::filesystem::path& folder);

// What the user should know before training: which linear layers an FP8 export of the whole model's
// `units` would leave in BF16, and why. Empty if there are none, and for the other types.
std::string DescribeExport(absl::Span<const fsdp::UnitSpec> units, DType dtype);

// Counts the device memory that an export takes for a while, which is the same for every type.
void PlanExport(absl::Span<const fsdp::UnitSpec> units, BufferArena& arena);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_EXPORT_H_
