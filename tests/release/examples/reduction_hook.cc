// A reduction hook that clips each rank's gradients before they are summed, so that no single
// microbatch can dominate a step. `AdamWOptions::clip_norm` sees only the sum.
//   tools/bazel run //examples:reduction_hook

#include <cmath>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "comm/future.h"
#include "device/stream.h"
#include "examples/mlp.h"
#include "fsdp/adamw.h"
#include "fsdp/options.h"
#include "fsdp/reduce_hook.h"
#include "fsdp/shard_manager.h"

namespace shard8::examples {
namespace {

constexpr float kMaxNorm = 5;

// A call sees one unit's gradients from one microbatch, so the limit is on each unit's norm.
absl::StatusOr<comm::Future> ClipAndSum(const fsdp::Reduction& reduction) {
  // The host can read a CPU device's memory. On a GPU, queue kernels on `reduction.stream`.
  const absl::Span<float> gradients(reduction.gradients.as<float>(), reduction.gradients.count);
  float squares = 0;
  for (float gradient : gradients) squares += gradient * gradient;
  if (const float norm = std::sqrt(squares); norm > kMaxNorm) {
    for (float& gradient : gradients) gradient *= kMaxNorm / norm;
  }
  return fsdp::DivideAndSum(reduction);
}

absl::Status Train(comm::Communicator& ranks, Stream& stream) {
  const fsdp::Options options = {.reduce_hook = ClipAndSum};
  ABSL_ASSIGN_OR_RETURN(auto shards,
                        fsdp::ShardManager::Create({.shard = &ranks}, MlpUnits(), options));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(*shards));
  for (int n = 1; n <= kSteps; ++n) {
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = kMicrobatches}));
    ABSL_ASSIGN_OR_RETURN(const float loss, RunPlainPasses(step, stream));
    ABSL_RETURN_IF_ERROR(FinishAndPrint(ranks, step, stream, n, {loss}).status());
    ABSL_RETURN_IF_ERROR(optimizer->Step(stream, kAdamWRate));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8::examples

int main() { return shard8::examples::RunExample(2, shard8::examples::Train); }
