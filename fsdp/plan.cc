#include "fsdp/plan.h"

#include "absl/status/status_macros.h"
#include "fp8/sharded_weights.h"
#include "fsdp/layout.h"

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
  if (shape.shards < 1 || shape.replicas < 1 || shape.shards > kMaxRanks / shape.replicas ||
      shape.global_microbatches < 1) {
    return absl::InvalidArgumentError("a plan needs a microbatch, and from 1 to 2^20 ranks");
  }
  ABSL_RETURN_IF_ERROR(CheckOptions(options, shape.replicas));
  ABSL_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(units, shape.shards));
  Plan plan;
  const auto add = [&](Purpose purpose, int64_t bytes) {
    plan.memory_bytes[static_cast<int>(purpose)] += bytes;
  };
  const auto add_pool = [&](Purpose purpose, Pool pool) {
    add(purpose, pool.buffers * pool.bytes);
  };
  add(Purpose::kMasterWeights, layout.master_count * kFloat);
  add(Purpose::kGradientShards, layout.gradient_count * kFloat);
  add(Purpose::kOptimizerState, 2 * layout.gradient_count * kFloat);
  add(Purpose::kCastShards, layout.cast_bytes);
  add_pool(Purpose::kGatheredWeights, layout.SharedWeights(options));
  add_pool(Purpose::kFullGradients, layout.SharedGradients(options));
  add(Purpose::kFullGradients, layout.WireCount(options) * SizeOf(options.reduce_dtype));

  const bool once = options.reduce != Reduce::kEveryMicrobatch;
  const int64_t rounds = CeilDiv(shape.global_microbatches, int64_t{shape.shards} * shape.replicas);
  for (const UnitLayout& unit : layout.units) {
    for (const ParamSpec& param : unit.spec.params) {
      if (!IsFp8(param.dtype)) continue;
      add(Purpose::kCastShards,
          fp8::ShardedWeights::BytesFor(param.recipe, param.shape[0], param.shape[1]));
      for (const fp8::Role role : fp8::kRoles) {
        add(Purpose::kWorkspace, param.recipe.history(role) * kFloat);
      }
    }
    if (unit.has_own_buffer()) add(Purpose::kGatheredWeights, unit.gathered_bytes);
    if (unit.spec.tied) {
      add(Purpose::kFullGradients, options.max_open_passes * unit.gradient_count * kFloat);
    }
    if (once) add(Purpose::kFullGradients, unit.gradient_count * SizeOf(options.accumulate_dtype));
    for (const FlatLayout& flat : unit.flats) {
      plan.gather_bytes +=
          GathersOf(unit.spec, rounds) * (flat.count - flat.shard_count) * SizeOf(flat.dtype);
    }
  }
  plan.reduce_bytes = (once ? 1 : rounds) * layout.gradient_count * (shape.shards - 1) *
                      SizeOf(options.reduce_dtype);
  plan.replica_bytes = 2 * layout.gradient_count * kFloat * (shape.replicas - 1) / shape.replicas;
  return plan;
}

}  // namespace shard8::fsdp
