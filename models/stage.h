#ifndef SHARD8_MODELS_STAGE_H_
#define SHARD8_MODELS_STAGE_H_

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "fsdp/shard_manager.h"
#include "models/layers.h"
#include "pipeline/placement.h"
#include "pipeline/stage.h"

namespace shard8::models {

// What the step that is running trains on.
struct StepData {
  absl::Span<const Batch> batches;  // By round.
  View losses;                      // By microbatch.
};

// The one walk over a model's layers, forward and backward. A whole model is a single stage.
class Stage final : public pipeline::Stage {
 public:
  using OpenPass = absl::FunctionRef<absl::StatusOr<fsdp::Pass>(fsdp::UnitId)>;

  // Has the `range` of the model's units. A tied table that it needs for the head alone is the last
  // of `local.units`. With `holds_table`, one pass on that table serves the embedding and the head.
  Stage(Workspace& space, const StepData& data, absl::Span<const fsdp::UnitSpec> units,
        UnitRange range, const pipeline::LocalStage& local, bool holds_table);

  // A forward that no backward pass follows. It returns what the last layer does.
  absl::StatusOr<View> Evaluate(fsdp::ShardManager& shards, Stream& stream, const Batch& batch,
                                View loss, View input, View output);

  absl::Status Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override;
  absl::Status Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override {
    return Propagate(step, stream, work, /*pause=*/false);
  }
  absl::Status InputGradients(fsdp::Step& step, Stream& stream,
                              const pipeline::Work& work) override {
    return Propagate(step, stream, work, /*pause=*/!space_.options.recompute);
  }
  absl::Status WeightGradients(fsdp::Step& step, Stream& stream,
                               const pipeline::Work& work) override;

 private:
  struct Turn;

  // All microbatches share the head's. Under recomputation, so do all blocks that are alike.
  struct Activations {
    std::unique_ptr<Layer> layer;
    const Turn* owner = nullptr;  // Whose values they hold.
  };

  // One layer's part in one microbatch.
  struct Turn {
    std::optional<fsdp::UnitId> unit;  // None for a tied embedding, which has only the table.
    bool uses_table = false;
    bool embeds = false;
    bool is_block = false;
    bool needs_backward = true;
    Activations* activations = nullptr;
    View input;
    std::optional<fsdp::Pass> pass, table;

    Call On(Call call) {
      call.pass = pass ? &*pass : &*table;
      call.table = table ? &*table : nullptr;
      return call;
    }
  };

  absl::Status Open(Turn& turn, OpenPass open);
  absl::Status Close(Turn& turn);
  absl::StatusOr<View> Walk(OpenPass open, const Call& call, const pipeline::Work& work);
  Call CallFor(Stream& stream, const pipeline::Work& work, Phase phase) const;
  absl::Status Propagate(fsdp::Step& step, Stream& stream, const pipeline::Work& work, bool pause);

  Workspace& space_;
  const StepData& data_;
  const bool holds_table_;
  const fsdp::UnitId table_;
  std::optional<fsdp::Pass> held_table_;
  std::deque<Activations> activations_;
  std::vector<std::vector<Turn>> slots_;  // By slot, then by layer.
};

}  // namespace shard8::models

#endif  // SHARD8_MODELS_STAGE_H_
