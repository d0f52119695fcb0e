#ifndef SHARD8_MODELS_LLAMA_SPEC_H_
#define SHARD8_MODELS_LLAMA_SPEC_H_

#include <array>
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

// `kAuto` takes cuDNN for BF16 activations on a GPU, unless it refuses or disagrees with the tiles.
enum class AttentionChoice : uint8_t { kAuto, kCudnn, kTiled };

struct LlamaOptions {
  // The largest batch.
  int64_t max_sequences = 1;
  int64_t max_length = 1;
  // Keeps only each block's input, and runs its forward again in its backward. The bits are the
  // same. A backward pass is then not split: its first half also computes the weight gradients.
  bool recompute = false;
  int threads = 1;  // Of a CPU device.
  AttentionChoice attention = AttentionChoice::kAuto;
  bool deterministic = false;  // Whether cuDNN's backward must give the same bits in every run.
  // The head and the loss take this many tokens at a time. Each chunk reads the head's weight and
  // adds to its gradient, and at this size its products take longer than that does on an H100.
  int64_t head_chunk = 2048;
  // Whether a GPU's kernels cast their own results to FP8 where they can. The bits are the same.
  bool fuse_casts = true;
  float lora_scale = 1;  // What multiplies the adapters' results.
};

// The layers of a block that share their input.
inline constexpr auto kQkvLayers = std::to_array<std::string_view>({"q_proj", "k_proj", "v_proj"});
inline constexpr auto kGateAndUpLayers = std::to_array<std::string_view>({"gate_proj", "up_proj"});

// What a linear layer may have beside its "weight", by how the parameters' names end.
inline constexpr std::string_view kBias = "bias";
inline constexpr std::string_view kLoraA = "lora_A.weight";  // [rank, inputs]
inline constexpr std::string_view kLoraB = "lora_B.weight";  // [outputs, rank]

// Optimizer groups: the weights of the blocks' linear layers, the norms and biases, the embedding
// with the head, and LoRA's matrices.
inline constexpr int kMatrixGroup = 0;
inline constexpr int kVectorGroup = 1;
inline constexpr int kTableGroup = 2;
inline constexpr int kAdapterGroup = 3;
inline constexpr int kGroupCount = 4;

// The embedding, each block, and the final norm with the head. Parameters have Hugging Face's names
// and shapes, and start from random values. You may then give
// each E4M3 weight its own recipe, or make it BF16. The head's may become E4M3; if it is tied to
// the embedding, its recipe must `keep_bf16`.
std::vector<fsdp::UnitSpec> LlamaUnits(const LlamaConfig& config, Precision precision,
                                       uint64_t seed);

// Freezes parameters of those units by name, and returns how many. The backward pass then stops at
// the first unit that trains.
int Freeze(absl::FunctionRef<bool(const std::string&)> is_frozen,
           std::vector<fsdp::UnitSpec>& units);

inline DType ActivationTypeOf(absl::Span<const fsdp::UnitSpec> units) {
  return units.back().params.front().dtype;
}

// It is the embedding's if the two are tied.
template <typename Units>
auto& HeadWeightOf(Units& units) {
  return (units.front().tied ? units.front() : units.back()).params.back();
}

inline constexpr int kNoParam = -1;

// The index of a layer's parameter in its unit, or `kNoParam`. `layer` is the last part of the
// layer's name, as in "q_proj".
int FindParam(const fsdp::UnitSpec& unit, std::string_view layer, std::string_view kind = "weight");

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
