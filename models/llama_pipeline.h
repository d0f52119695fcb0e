// The Llama as pipeline stages.

#ifndef SHARD8_MODELS_LLAMA_PIPELINE_H_
#define SHARD8_MODELS_LLAMA_PIPELINE_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "models/llama.h"
#include "pipeline/runner.h"

namespace shard8::models {

// Cuts the units of `LlamaUnits` into stages. Blocks are spread evenly, with any spare ones on the
// early stages. The embedding joins the first and the head the last, unless there are more stages
// than blocks.
absl::StatusOr<std::vector<pipeline::StageSpec>> LlamaStages(const LlamaConfig& config,
                                                             absl::Span<const fsdp::UnitSpec> units,
                                                             const LlamaOptions& options,
                                                             int stages);

// Not thread-safe. Use it on one stream.
//
// One pipeline rank's stages of a Llama, and their activations. The runner that it is given was
// made from `LlamaStages` of the same arguments. Calls are collective, and every pipeline rank
// passes the same batches. With `recompute`, a backward is not split: its first half does all of
// it.
class LlamaPipeline {
 public:
  static absl::StatusOr<std::unique_ptr<LlamaPipeline>> Create(
      Stream& stream, const LlamaConfig& config, absl::Span<const fsdp::UnitSpec> units,
      const LlamaOptions& options, const pipeline::Placement& placement);
  ~LlamaPipeline();

  // What its activations would take. It allocates nothing.
  static absl::StatusOr<int64_t> PlanActivations(const LlamaConfig& config,
                                                 absl::Span<const fsdp::UnitSpec> units,
                                                 const LlamaOptions& options,
                                                 const pipeline::Placement& placement);

  // Runs a step's microbatches; `batches` has one for each of the step's local ones. The last stage
  // adds the mean loss of microbatch k to float k of `losses`.
  absl::Status Train(pipeline::Runner& runner, fsdp::Step& step, Stream& stream,
                     absl::Span<const Batch> batches, View losses);

  // As in `Llama`, on the rank of the last stage. Elsewhere `loss` is left alone, and the logits
  // are empty.
  absl::Status Evaluate(pipeline::Runner& runner, Stream& stream, const Batch& batch, View loss);
  absl::StatusOr<View> Logits(pipeline::Runner& runner, Stream& stream, const Batch& batch);

 private:
  struct State;

  explicit LlamaPipeline(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_PIPELINE_H_
