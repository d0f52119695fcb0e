// A stage of your own under `pipeline::Runner`: the model is cut in two, each half is sharded over
// two ranks, and a generated 1F1B schedule drives them.
//   tools/bazel run //examples:pipeline_stages

#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "comm/communicator.h"
#include "comm/mesh.h"
#include "device/stream.h"
#include "examples/mlp.h"
#include "fsdp/adamw.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"
#include "pipeline/generators.h"
#include "pipeline/placement.h"
#include "pipeline/runner.h"
#include "pipeline/stage.h"

namespace shard8::examples {
namespace {

constexpr int kStages = 2, kShards = 2;
constexpr int kRounds = CeilDiv(kMicrobatches, kShards);  // The most that a pipeline runs.

// The first stage gets no `input` and the last no `output`, so `Mlp` uses its data and loss there.
class MlpStage final : public pipeline::Stage {
 public:
  explicit MlpStage(const pipeline::LocalStage& local) : slots_(local.slots, Mlp(local.units)) {}

  absl::Status Forward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override {
    Mlp& mlp = slots_[work.slot];
    ABSL_ASSIGN_OR_RETURN(const float part,
                          mlp.Forward(step, stream, work.microbatch, work.input, work.output));
    loss_ += part;
    return absl::OkStatus();
  }

  absl::Status Backward(fsdp::Step& step, Stream& stream, const pipeline::Work& work) override {
    Mlp& mlp = slots_[work.slot];
    return mlp.Backward(step, stream, work.microbatch, work.output_gradient, work.input_gradient);
  }

  float TakeLoss() { return std::exchange(loss_, 0.0F); }

 private:
  std::vector<Mlp> slots_;
  float loss_ = 0;
};

absl::Status Train(comm::Communicator& world, Stream& stream) {
  const std::vector<fsdp::UnitSpec> units = MlpUnits();
  const std::vector<pipeline::StageSpec> specs = {
      {.units = {units[0], units[1]}, .output_count = kCount}, {.units = {units[2], units[3]}}};
  ABSL_ASSIGN_OR_RETURN(auto groups, comm::MeshGroups::Split(world, {.pipeline_ranks = kStages}));
  ABSL_ASSIGN_OR_RETURN(auto schedule, pipeline::Generate("1f1b", kStages, kRounds));
  ABSL_ASSIGN_OR_RETURN(auto runner, pipeline::Runner::Create(groups.mesh(), schedule, specs));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(runner->shards()));
  MlpStage stage(runner->placement().stages().front());  // Under 1F1B a rank has only one.
  for (int n = 1; n <= kSteps; ++n) {
    ABSL_ASSIGN_OR_RETURN(auto step, runner->shards().BeginStep({kMicrobatches}));
    ABSL_RETURN_IF_ERROR(runner->Run(step, stream, {&stage}));
    ABSL_RETURN_IF_ERROR(FinishAndPrint(world, step, stream, n, {stage.TakeLoss()}).status());
    ABSL_RETURN_IF_ERROR(optimizer->Step(stream, kAdamWRate));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8::examples

int main() { return shard8::examples::RunExample(4, shard8::examples::Train); }
