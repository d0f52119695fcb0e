// Muon, with BF16 masters and 8-bit momentum in host memory.
//   tools/bazel run //examples:muon

#include "fsdp/muon.h"

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "comm/communicator.h"
#include "device/stream.h"
#include "examples/mlp.h"
#include "fsdp/options.h"
#include "fsdp/shard_manager.h"

namespace shard8::examples {
namespace {

absl::Status Train(comm::Communicator& ranks, Stream& stream) {
  const fsdp::Options options = {.master_dtype = DType::kBF16,
                                 .optimizer_state = fsdp::OptimizerState::k8Bit,
                                 .offload = fsdp::Offload::kOptimizer};
  ABSL_ASSIGN_OR_RETURN(auto shards,
                        fsdp::ShardManager::Create({.shard = &ranks}, MlpUnits(), options));
  // All of this model's parameters are matrices, and have the default `ParamSpec::group` of 0.
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::Muon::Create(*shards, {.matrix_groups = {0}}));
  for (int n = 1; n <= kSteps; ++n) {
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = kMicrobatches}));
    ABSL_ASSIGN_OR_RETURN(const float loss, RunPlainPasses(step, stream));
    ABSL_RETURN_IF_ERROR(FinishAndPrint(ranks, step, stream, n, {loss}).status());
    ABSL_RETURN_IF_ERROR(optimizer->Step(stream, /*lr=*/0.1));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8::examples

int main() { return shard8::examples::RunExample(2, shard8::examples::Train); }
