#include "fsdp/plan.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "fsdp/optim/updater.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {
namespace {

constexpr int64_t kFloat = SizeOf(DType::kF32);
constexpr int kMaxRanks = 1 << 20;

// How often a step gathers a unit.
int64_t GathersOf(const UnitSpec& spec, int64_t rounds) {
  if (!spec.needs_backward()) return spec.reshard_after_forward ? rounds : 1;
  return 1 + (spec.reshard_after_forward ? rounds : 0) +
         (spec.reshard_after_backward ? rounds - 1 : 0);
}

}  // namespace

absl::StatusOr<Plan> PlanShards(absl::Span<const UnitSpec> units, const PlanShape& shape,
                                const Options& options) {
  if (shape.shards < 1 || shape.replicas < 1 || shape.pipeline_ranks < 1 ||
      shape.shards > kMaxRanks / shape.replicas / shape.pipeline_ranks ||
      shape.global_microbatches < 1) {
    return absl::InvalidArgumentError("a plan needs a microbatch, and from 1 to 2^20 ranks");
  }
  ABSL_RETURN_IF_ERROR(CheckOptions(options, shape.replicas));
  ABSL_ASSIGN_OR_RETURN(Layout placed, Layout::Create(units, shape.shards, options));
  ABSL_RETURN_IF_ERROR(CheckMatrices(placed, shape.muon_groups));
  Runtime runtime(std::move(placed), options, Groups(), /*device=*/nullptr);
  const Layout& layout = runtime.layout();
  BufferArena& arena = runtime.arena();
  const int64_t fp8_bytes = runtime.store().PlanFp8(options.fp8, arena);
  const int data_ranks = shape.shards * shape.replicas;
  const Updater updater(runtime, {shape.muon_groups}, data_ranks, arena);
  arena.Count(comm::Communicator::TextBufferBytes(data_ranks * shape.pipeline_ranks));
  for (const int64_t bytes : runtime.reducer().MpiWorkspaces()) arena.Count(shape.mpi ? bytes : 0);
  Plan plan = {.memory_bytes = arena.bytes(), .host_memory_bytes = arena.host_bytes()};

  const bool once = options.reduce != Reduce::kEveryMicrobatch;
  const int64_t rounds = CeilDiv(shape.global_microbatches, data_ranks);
  for (const UnitLayout& unit : layout.units) {
    for (const FlatLayout& flat : unit.flats) {
      plan.gather_bytes +=
          GathersOf(unit.spec, rounds) * (flat.count - flat.shard_count) * SizeOf(flat.dtype);
    }
  }
  plan.reduce_bytes = (once ? 1 : rounds) * layout.gradient_count * (shape.shards - 1) *
                      SizeOf(options.reduce_dtype);
  if (options.fp8.statistics) plan.reduce_bytes += 2 * fp8_bytes * (data_ranks - 1) / data_ranks;
  plan.replica_bytes = 2 * layout.gradient_count * kFloat * (shape.replicas - 1) / shape.replicas;
  // A matrix goes to its owner and back, but for the owner's own part, and then to other replicas.
  const int64_t matrix_bytes = updater.orthogonalizer().element_count() * SizeOf(DType::kBF16);
  plan.optimizer_bytes = 2 * (matrix_bytes - matrix_bytes / shape.shards) / data_ranks +
                         matrix_bytes / data_ranks * (shape.replicas - 1);
  return plan;
}

}  // namespace shard8::fsdp
