#ifndef SHARD8_MODELS_SAFETENSORS_H_
#define SHARD8_MODELS_SAFETENSORS_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "fsdp/spec.h"

namespace shard8::models {

// Makes every parameter start from the tensor of its name in the folder's *.safetensors files,
// which may be FP32, BF16 or FP16. Only headers are read here; each rank then reads just its own
// slices.
//
// A tensor that is missing, has another shape, or belongs to no parameter is an error.
absl::Status InitializeFromSafetensors(const std::filesystem::path& folder,
                                       std::vector<fsdp::UnitSpec>& units);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_SAFETENSORS_H_
