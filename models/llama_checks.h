#ifndef SHARD8_MODELS_LLAMA_CHECKS_H_
#define SHARD8_MODELS_LLAMA_CHECKS_H_

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "models/llama.h"

namespace shard8::models {

absl::Status CheckModel(const LlamaConfig& config, absl::Span<const fsdp::UnitSpec> units,
                        const LlamaOptions& options);
absl::Status CheckBatch(const Batch& batch, const LlamaOptions& options);
absl::Status CheckLoss(const Batch& batch, View loss);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_CHECKS_H_
