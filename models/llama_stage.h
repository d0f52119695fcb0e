#ifndef SHARD8_MODELS_LLAMA_STAGE_H_
#define SHARD8_MODELS_LLAMA_STAGE_H_

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "models/llama.h"
#include "models/llama_layers.h"
#include "pipeline/placement.h"
#include "pipeline/stage.h"

namespace shard8::models {

// What a rank's stages have in common.
struct StageContext {
  const Kernels* kernels = nullptr;
  LlamaLayers& layers;
  bool recompute = false;
  View gradient;    // Of the residual stream, on its way back through a stage.
  View recomputed;  // A block's output, which nothing reads.
  // Of the step that is running.
  absl::Span<const Batch> batches;
  View losses;
};

// The model's units from `first` up to `end`. With tied embeddings and the head but not unit 0, the
// last of `local.units` is the table.
class LlamaStage final : public pipeline::Stage {
 public:
  using OpenPass = absl::FunctionRef<absl::StatusOr<fsdp::Pass>(fsdp::UnitId)>;

  LlamaStage(StageContext& context, absl::Span<const fsdp::UnitSpec> units, int first, int end,
             const pipeline::LocalStage& local);

  // Returns the logits if it has the head. `training` is false in an evaluation.
  absl::StatusOr<View> Run(OpenPass open, bool training, Stream& stream, const Batch& batch,
                           const pipeline::Work& work);

  absl::Status Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override;
  absl::Status Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override;
  absl::Status InputGradients(fsdp::Step& step, Stream& stream,
                              const pipeline::Work& work) override;
  absl::Status WeightGradients(fsdp::Step& step, Stream& stream,
                               const pipeline::Work& work) override;

 private:
  enum class Part : uint8_t { kEmbedding, kBlock, kHead };

  struct Piece {
    Part part = Part::kBlock;
    fsdp::UnitId unit;
    bool needs_backward = true;
  };

  // One microbatch's, by piece.
  struct Slot {
    std::vector<View> inputs;  // The first is the runner's.
    std::vector<BlockActivations> blocks;
    HeadActivations head;
    std::vector<std::optional<fsdp::Pass>> paused;
    std::optional<fsdp::Pass> paused_table;
  };

  absl::Status Propagate(fsdp::Step& step, Stream& stream, const pipeline::Work& work, bool pause);

  StageContext& context_;
  std::vector<Piece> pieces_;
  std::optional<fsdp::UnitId> table_;  // If it is the head's weight.
  std::vector<Slot> slots_;
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_LLAMA_STAGE_H_
