// A microbatch scheduler written by hand. It gathers and reduces each unit once in a step, and runs
// one forward, one backward in between, with two microbatches in flight.
//   tools/bazel run //examples:scheduler

#include <array>
#include <iterator>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "device/stream.h"
#include "examples/mlp.h"
#include "fsdp/adamw.h"
#include "fsdp/options.h"
#include "fsdp/shard_manager.h"
#include "fsdp/spec.h"
#include "fsdp/step.h"

namespace shard8::examples {
namespace {

constexpr int kInFlight = 2;

// Four microbatches run as F0 F1 B0 F2 B1 F3 B2 B3. Returns this rank's part of the loss.
absl::StatusOr<float> RunSchedule(fsdp::ShardManager& shards, fsdp::Step& step, Stream& stream) {
  for (int i = 0; i < kLayers; ++i) {
    ABSL_RETURN_IF_ERROR(shards.Unshard(fsdp::UnitId(i)));
  }
  // Passes on held units issue no collective, so a rank with fewer microbatches need not idle.
  const std::vector<fsdp::MicrobatchId>& mine = step.local_microbatches();
  std::array<Mlp, kInFlight> slots;
  float loss = 0;
  for (int i = 0; i < std::ssize(mine) + kInFlight; ++i) {
    Mlp& slot = slots[i % kInFlight];
    if (i >= kInFlight) {
      ABSL_RETURN_IF_ERROR(slot.Backward(step, stream, mine[i - kInFlight]));
    }
    if (i < std::ssize(mine)) {
      ABSL_ASSIGN_OR_RETURN(const float part, slot.Forward(step, stream, mine[i]));
      loss += part;
    }
  }
  for (int i = kLayers - 1; i >= 0; --i) {
    ABSL_RETURN_IF_ERROR(step.ReduceGradients(fsdp::UnitId(i)));
    ABSL_RETURN_IF_ERROR(shards.Reshard(fsdp::UnitId(i)));
  }
  return loss;
}

absl::Status Train(comm::Communicator& ranks, Stream& stream) {
  const fsdp::Options options = {
      .prefetch_depth = 0, .max_held_units = kLayers, .reduce = fsdp::Reduce::kOnRequest};
  ABSL_ASSIGN_OR_RETURN(auto shards,
                        fsdp::ShardManager::Create({.shard = &ranks}, MlpUnits(), options));
  ABSL_ASSIGN_OR_RETURN(auto optimizer, fsdp::AdamW::Create(*shards));
  for (int n = 1; n <= kSteps; ++n) {
    ABSL_ASSIGN_OR_RETURN(auto step, shards->BeginStep({.global_microbatches = kMicrobatches}));
    ABSL_ASSIGN_OR_RETURN(const float loss, RunSchedule(*shards, step, stream));
    ABSL_RETURN_IF_ERROR(FinishAndPrint(ranks, step, stream, n, {loss}).status());
    ABSL_RETURN_IF_ERROR(optimizer->Step(stream, kAdamWRate));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shard8::examples

int main() { return shard8::examples::RunExample(2, shard8::examples::Train); }
