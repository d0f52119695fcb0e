// Llama and its relatives, and what the keys of a config.json mean for each.

#ifndef SHARD8_MODELS_HUGGING_FACE_FAMILIES_H_
#define SHARD8_MODELS_HUGGING_FACE_FAMILIES_H_

#include "absl/status/status.h"
#include "models/llama_config.h"
#include "nlohmann/json_fwd.hpp"

namespace shard8::models {

// Gives the root of a config.json its family's value for each absent key. Then names the first
// setting, if any, that asks for something which that family does not compute here.
absl::Status CompleteForFamily(nlohmann::json& root);

// Sets the fields in which families differ, from a completed root. The sizes must have been read.
absl::Status ReadFamily(const nlohmann::json& root, LlamaConfig& config);

// The reverse. For a plain Llama it writes only the type and the architecture.
void WriteFamily(const LlamaConfig& config, nlohmann::ordered_json& root);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_HUGGING_FACE_FAMILIES_H_
