// An optimizer of your own, SGD with momentum, and checkpoints that are written while it trains.
// A second run resumes after step 40, and prints the same last losses as the first.
//   tools/bazel run //examples:resumable_sgd -- "$PWD/runs/sgd"

#include <cstdint>
#include <iostream>
#include <iterator>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "comm/communicator.h"
#include "device/memory.h"
#include "device/stream.h"
#include "device/view.h"
#include "examples/mlp.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "fsdp/results.h"
#include "fsdp/shard_manager.h"
#include "fsdp/state_tensor.h"

namespace shard8::examples {
namespace {

constexpr float kRate = 0.02F, kMomentum = 0.9F;
constexpr int kSaveEvery = 20;

// The host can write a CPU device's memory. On a GPU, the inner loop is a kernel on `stream`.
absl::Status SgdStep(const fsdp::ModelPart& model, Stream& stream) {
  ABSL_ASSIGN_OR_RETURN(fsdp::ShardWriter writer, model.shards->WriteTrainable(stream));
  for (const fsdp::StateTensor& state : model.state) {
    const fsdp::ParamShard& param = model.shards->params()[state.param];
    float* velocity = state.view.as<float>();
    for (int64_t i = 0; i < param.gradients.count; ++i) {
      velocity[i] = kMomentum * velocity[i] + param.gradients.as<float>()[i];
      param.weights.as<float>()[i] -= kRate * velocity[i];
    }
  }
  return writer.Close();
}

absl::Status Train(comm::Communicator& ranks, Stream& stream, const char* folder) {
  ABSL_ASSIGN_OR_RETURN(auto shards, fsdp::ShardManager::Create({.shard = &ranks}, MlpUnits()));
  fsdp::ModelPart model = {.shards = shards.get()};
  std::vector<Buffer> velocities(shards->params().size());
  for (int i = 0; i < std::ssize(velocities); ++i) {
    const View weights = shards->params()[i].weights;
    ABSL_ASSIGN_OR_RETURN(velocities[i], ranks.device().Allocate(weights.dtype, weights.count,
                                                                 Purpose::kOptimizerState));
    ABSL_RETURN_IF_ERROR(stream.Zero(velocities[i].view()));
    model.state.push_back({.param = i, .name = "sgd.momentum", .view = velocities[i].view()});
  }

  ABSL_ASSIGN_OR_RETURN(auto checkpoints, fsdp::Checkpointer::Create(ranks, {.folder = folder}));
  ABSL_ASSIGN_OR_RETURN(const fsdp::LoadResult loaded, checkpoints->Load(stream, {model}));
  for (int64_t n = loaded.progress ? loaded.progress->step + 1 : 1; n <= kSteps; ++n) {
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = kMicrobatches}));
    ABSL_ASSIGN_OR_RETURN(const float loss, RunPlainPasses(step, stream));
    // Summing `writing()` along with the loss spares `Poll` a collective of its own.
    ABSL_ASSIGN_OR_RETURN(const fsdp::StepResult result,
                          FinishAndPrint(ranks, step, stream, n, {loss, checkpoints->writing()}));
    if (result.finite) {
      ABSL_RETURN_IF_ERROR(SgdStep(model, stream));
    }
    ABSL_RETURN_IF_ERROR(checkpoints->Poll(stream, /*writing_ranks=*/result.sums[1]));
    if (n % kSaveEvery == 0) {
      ABSL_RETURN_IF_ERROR(checkpoints->StartSave(stream, {model}, {.step = n}));
    }
  }
  return checkpoints->Wait(stream);
}

}  // namespace
}  // namespace shard8::examples

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: resumable_sgd CHECKPOINT_FOLDER\n";
    return 1;
  }
  return shard8::examples::RunExample(2, [&](auto& ranks, auto& stream) {
    return shard8::examples::Train(ranks, stream, argv[1]);
  });
}
