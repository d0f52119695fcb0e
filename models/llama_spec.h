#ifndef SHARD8_MODELS_LLAMA_SPEC_H_
#define SHARD8_MODELS_LLAMA_SPEC_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "fsdp/spec.h"
#include "models/llama_config.h"

namespace shard8::models {

// Under `kFp8` the products in the blocks are FP8 where their shapes allow. All else is as `kBf16`:
// BF16 weights and activations, with FP32 sums and weight gradients.
enum class Precision : uint8_t { kFp32, kBf16, kFp8 };

// "fp32", "bf16" or "fp8".
std::string_view Name(Precision precision);

// Optimizer groups.
inline constexpr int kMatrixGroup = 0;
inline constexpr int kVectorGroup = 1;

// The embedding, each block, and the final norm with the head. Parameters have Hugging Face's names
// and shapes, and start from random values. `config` must pass `CheckConfig`. You may then give
// each E4M3 weight its own recipe, or make it BF16.
std::vector<fsdp::UnitSpec> LlamaUnits(const LlamaConfig& config, Precision precision,
                                       uint64_t seed);

// Freezes parameters of those units by name, and returns how many. The backward pass then stops at
// the first unit that trains.
int Freeze(absl::FunctionRef<bool(const std::string&)> is_frozen,
           std::vector<fsdp::UnitSpec>& units);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_SPEC_H_
