#include "fsdp/shard_sums.h"

#include "absl/status/status_macros.h"

namespace shard8::fsdp {

void ShardSums::Start() {
  if (layout_.mesh.tensor_ranks == 1) return;
  partial_ = store_.GradientRuns();
  std::erase_if(partial_,
                [](const GradientRun& run) { return run.kind != GradientRun::Kind::kPartial; });
}

absl::Status ShardSums::Sum(comm::Communicator& ranks, std::string_view name,
                            const FlatLayout& flat, View gradients) {
  if (flat.frozen || gradients.empty()) return absl::OkStatus();
  auto& [future, span] = pending_.emplace_back();
  span = tracer_.Begin(name, flat.label, std::nullopt);
  ABSL_ASSIGN_OR_RETURN(future, ranks.AllReduceInPlace(*options_.reduce_stream, gradients,
                                                       comm::ReduceOp::kSum, flat.label));
  return absl::OkStatus();
}

absl::Status ShardSums::SumUnit(comm::Communicator& ranks, std::string_view name, int unit) {
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    ABSL_RETURN_IF_ERROR(Sum(ranks, name, flats[i], store_.flat(unit, i).gradients));
  }
  return absl::OkStatus();
}

absl::Status ShardSums::SumReplicas(int unit) {
  comm::Communicator* replicas = groups_.shardings[layout_.units[unit].sharding].replicate;
  if (replicas == nullptr || started_[unit]) return absl::OkStatus();
  started_[unit] = true;
  return SumUnit(*replicas, "sum replicas", unit);
}

absl::Status ShardSums::Await() {
  for (auto& [sum, span] : pending_) {
    ABSL_RETURN_IF_ERROR(sum.Wait(*options_.reduce_stream));
    tracer_.Follow(span, sum);
    ABSL_RETURN_IF_ERROR(tracer_.End(span, *options_.reduce_stream));
  }
  pending_.clear();
  return absl::OkStatus();
}

absl::Status ShardSums::Finish(absl::FunctionRef<bool(int unit)> reduced) {
  for (int unit = 0; unit < std::ssize(started_); ++unit) {
    ABSL_RETURN_IF_ERROR(reduced(unit) ? SumReplicas(unit) : absl::OkStatus());
  }
  started_.assign(started_.size(), false);
  ABSL_RETURN_IF_ERROR(Await());
  for (const GradientRun& run : partial_) {
    if (!reduced(run.unit)) continue;
    ABSL_RETURN_IF_ERROR(Sum(*groups_.mesh.tensor, "sum partial gradients",
                             layout_.units[run.unit].flats[run.flat], run.gradients));
  }
  ABSL_RETURN_IF_ERROR(Await());
  for (const auto& [unit, holders] : options_.shared_units) {
    ABSL_RETURN_IF_ERROR(SumUnit(*holders, "sum stages", unit.value()));
    ABSL_RETURN_IF_ERROR(Await());
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
