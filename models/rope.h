#ifndef SHARD8_MODELS_ROPE_H_
#define SHARD8_MODELS_ROPE_H_

#include <cstdint>
#include <vector>

#include "models/llama_config.h"

namespace shard8::models {

// The table that `Kernels::Rope` takes on every back end, for positions below `length`.
std::vector<float> RopeTable(const LlamaConfig& config, int64_t length);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_ROPE_H_
