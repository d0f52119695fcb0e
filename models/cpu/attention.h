#ifndef SHARD8_MODELS_CPU_ATTENTION_H_
#define SHARD8_MODELS_CPU_ATTENTION_H_

#include "models/kernels.h"

namespace shard8::models {

// `Kernels::AttentionBackward` with `dy` for `y` if `gradients` is given, else
// `Kernels::Attention`.
absl::Status CpuAttention(Stream& stream, const AttentionShape& shape, const Qkv& in, View y,
                          const Qkv* gradients);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_CPU_ATTENTION_H_
