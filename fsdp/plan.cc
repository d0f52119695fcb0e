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

absl::StatusOr<MeshPlace> PlaceIn(const PlanShape& shape) {
  if (shape.shards < 1 || shape.replicas < 1 || shape.pipeline_ranks < 1 ||
      shape.tensor_ranks < 1 ||
      shape.shards > kMaxRanks / shape.replicas / shape.pipeline_ranks / shape.tensor_ranks ||
      shape.global_microbatches < 1) {
    return absl::InvalidArgumentError("a plan needs a microbatch, and from 1 to 2^20 ranks");
  }
  const int data_ranks = shape.shards * shape.replicas;
  const int experts = shape.expert_ranks.value_or(1);
  if (shape.expert_rank < 0 || shape.expert_rank >= experts || data_ranks % experts != 0) {
    return absl::InvalidArgumentError(
        "expert_ranks must divide shards times replicas, and expert_rank must be one of them");
  }
  return MeshPlace{
      .data_ranks = data_ranks,
      .shards = {shape.shards, shape.expert_ranks ? comm::ExpertShards(shape.shards, experts) : 0},
      .tensor_ranks = shape.tensor_ranks,
      .expert_ranks = experts,
      .expert_rank = shape.expert_rank};
}

}  // namespace

absl::StatusOr<Plan> PlanShards(absl::Span<const UnitSpec> units, const PlanShape& shape,
                                const Options& options) {
  ABSL_ASSIGN_OR_RETURN(const MeshPlace mesh, PlaceIn(shape));
  ABSL_RETURN_IF_ERROR(CheckOptions(options, shape.replicas));
  ABSL_ASSIGN_OR_RETURN(Layout placed, Layout::Create(units, mesh, options));
  ABSL_RETURN_IF_ERROR(CheckMatrices(placed, shape.muon_groups));
  Runtime runtime(std::move(placed), options, Groups(), /*device=*/nullptr);
  const Layout& layout = runtime.layout();
  BufferArena& arena = runtime.arena();
  const int64_t fp8_bytes = runtime.store().PlanFp8(options.fp8, arena);
  const int stage_ranks = mesh.data_ranks * mesh.tensor_ranks;
  const Updater updater(runtime, {shape.muon_groups}, arena);
  arena.Count(comm::Communicator::TextBufferBytes(stage_ranks * shape.pipeline_ranks));
  for (const int64_t bytes : runtime.reducer().MpiWorkspaces()) arena.Count(shape.mpi ? bytes : 0);
  Plan plan = {.memory_bytes = arena.bytes(), .host_memory_bytes = arena.host_bytes()};

  const bool once = options.reduce != Reduce::kEveryMicrobatch;
  const int64_t rounds = CeilDiv(shape.global_microbatches, mesh.data_ranks);
  std::array<int64_t, kShardings.size()> gradients = {};  // Of this rank's shards.
  for (const UnitLayout& unit : layout.units) {
    gradients[unit.sharding] += unit.gradient_count / mesh.shards[unit.sharding];
    for (const FlatLayout& flat : unit.flats) {
      plan.gather_bytes +=
          GathersOf(unit.spec, rounds) * (flat.count - flat.shard_count) * SizeOf(flat.dtype);
    }
  }
  for (const Sharding sharding : kShardings) {
    const int shards = mesh.shards[sharding];
    if (shards == 0) continue;
    const int replicas = mesh.holders(sharding) / shards;
    plan.reduce_bytes +=
        (once ? 1 : rounds) * gradients[sharding] * (shards - 1) * SizeOf(options.reduce_dtype);
    plan.replica_bytes += 2 * gradients[sharding] * kFloat * (replicas - 1) / replicas;
  }
  if (options.fp8.statistics) plan.reduce_bytes += 2 * fp8_bytes * (stage_ranks - 1) / stage_ranks;
  plan.optimizer_bytes = updater.orthogonalizer().sent_bytes();
  return plan;
}

}  // namespace shard8::fsdp
