#ifndef SHARD8_TESTS_FSDP_MESH_PARALLEL_STAGE_H_
#define SHARD8_TESTS_FSDP_MESH_PARALLEL_STAGE_H_

#include <array>
#include <cmath>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "fsdp/shard_manager.h"
#include "pipeline/stage.h"
#include "tests/fsdp/mesh/serial_model.h"
#include "tests/support/bench.h"

namespace shard8::testing {

// What all stages of a rank know about the step that is running.
struct StepScript {
  int step = 0;
  int microbatches = 0;
  int poison = -1;  // This rank makes one gradient infinite, after so many others.
  bool poisoned = false;
};

// Consecutive layers of a `RandomModel`, with real tensor and expert parallelism. It computes on
// the device, and never waits for it within a step.
class ParallelStage : public pipeline::Stage {
 public:
  struct Layer {
    int unit = 0;  // In the model.
    fsdp::UnitId id;
    std::optional<int> expert_rank;
  };

  ParallelStage(Rank& rank, const RandomModel& model, const fsdp::ShardManager& shards,
                std::vector<Layer> layers, StepScript& script)
      : rank_(rank), model_(model), shards_(shards), layers_(std::move(layers)), script_(script) {}

  // Before each step.
  void Prepare(const fsdp::Step& step);

  absl::Status Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override;
  absl::Status Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override;
  absl::Status InputGradients(fsdp::Step& step, Stream& stream,
                              const pipeline::Work& work) override;
  absl::Status WeightGradients(fsdp::Step& step, Stream& stream,
                               const pipeline::Work& work) override;

 private:
  // The input of each of a layer's products, and the last one's output.
  using Values = std::array<View, RandomModel::kParams + 1>;

  // A layer's turn with a microbatch.
  struct Turn {
    Values values, gradients;
    std::optional<int64_t> rows;  // Unless its backward pass reports nothing.
    std::optional<fsdp::Pass> backward;
  };

  struct Round {
    View x;  // The input, then the output, and then their gradients.
    View tokens;
    std::vector<Turn> layers;
  };

  struct Routing {
    View own;  // The rows of `x` that pass through the layer.
    std::vector<int64_t> sent, received;
    int64_t rows = 0;  // That this rank computes.
  };

  Values NewValues();
  Routing Route(const Layer& layer, int microbatch, View x) const;
  void Dispatch(const Layer& layer, const Routing& routing, View to) const;
  // Adds the results to the rows that they came from.
  void Combine(const Layer& layer, const Routing& routing, View from) const;
  void SumOverTensorGroup(View values) const;
  int64_t WidthOf(int index) const;
  Matrix RowsOf(const Values& values, int index, int64_t rows) const;
  Matrix WeightOf(const fsdp::Pass& pass, int param) const;
  absl::Status Propagate(fsdp::Step& step, Stream& stream, const pipeline::Work& work, bool paused);
  void FinishTurn(Turn& turn);

  Rank& rank_;
  const RandomModel& model_;
  const fsdp::ShardManager& shards_;
  const comm::Mesh& mesh_ = shards_.mesh();
  const std::vector<Layer> layers_;
  StepScript& script_;
  const View one_ = rank_.Put({1}), infinity_ = rank_.Put({INFINITY});
  const View returned_ = rank_.New(DType::kF32, RandomModel::kCount);
  std::deque<Round> rounds_;
};

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FSDP_MESH_PARALLEL_STAGE_H_
