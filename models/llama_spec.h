#ifndef SHARD8_MODELS_LLAMA_SPEC_H_
#define SHARD8_MODELS_LLAMA_SPEC_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "fsdp/spec.h"
#include "models/llama_config.h"
#include "pipeline/stage.h"

namespace shard8::models {

// Under `kFp8` the linear layers in the blocks are FP8 where their shapes allow. All else is as
// `kBf16`: BF16 weights and activations, with FP32 sums and weight gradients.
enum class Precision : uint8_t { kFp32, kBf16, kFp8 };

struct LlamaOptions {
  // The largest batch.
  int64_t max_sequences = 1;
  int64_t max_length = 1;
  // Keeps only each block's input, and runs its forward again in its backward. The bits are the
  // same. A backward pass is then not split: its first half also computes the weight gradients.
  bool recompute = false;
  int threads = 1;  // Of a CPU device.
};

// Optimizer groups.
inline constexpr int kMatrixGroup = 0;
inline constexpr int kVectorGroup = 1;

// The embedding, each block, and the final norm with the head. Parameters have Hugging Face's names
// and shapes, and start from random values. You may then give
// each E4M3 weight its own recipe, or make it BF16.
std::vector<fsdp::UnitSpec> LlamaUnits(const LlamaConfig& config, Precision precision,
                                       uint64_t seed);

// Freezes parameters of those units by name, and returns how many. The backward pass then stops at
// the first unit that trains.
int Freeze(absl::FunctionRef<bool(const std::string&)> is_frozen,
           std::vector<fsdp::UnitSpec>& units);

inline DType ActivationTypeOf(absl::Span<const fsdp::UnitSpec> units) {
  return units.front().params.front().dtype;
}

// The index of a layer's weight in its unit, by the last part of the layer's name, as in "q_proj".
// It is past the last parameter if the unit has no such layer.
int FindParam(const fsdp::UnitSpec& unit, std::string_view layer);

struct UnitRange {
  int first = 0;
  int end = 0;
};

// A stage's units. Blocks are spread evenly, with any spare ones on the early stages. The embedding
// joins the first stage and the head the last, unless there are more stages than blocks.
UnitRange UnitsOfStage(int stage, int stages, int units);
absl::StatusOr<std::vector<pipeline::StageSpec>> LlamaStages(const LlamaConfig& config,
                                                             absl::Span<const fsdp::UnitSpec> units,
                                                             const LlamaOptions& options,
                                                             int stages);

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_SPEC_H_
