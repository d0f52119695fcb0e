// The part of `Placement` that decides when a rank's units are gathered, and counts the traffic.

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "pipeline/placement.h"

namespace shard8::pipeline {
namespace {

using Kind = Action::Kind;

bool MovesWeights(Kind kind) { return kind == Kind::kUnshard || kind == Kind::kReshard; }

bool Computes(Kind kind) {
  return kind == Kind::kForward || kind == Kind::kBackward || kind == Kind::kInputGradients ||
         kind == Kind::kWeightGradients;
}

// A tied unit has a buffer of its own, so resharding it would free nothing.
bool WantsResharding(const fsdp::UnitSpec& unit) {
  return unit.reshard_after_forward && !unit.tied;
}

// By unit: -1 if it shares the pool of dense units, or else the expert rank in whose pool it is.
// Experts that are all on rank 0 count as dense, as they are on a mesh without an expert group.
std::vector<int> PoolsOf(absl::Span<const fsdp::UnitSpec> units) {
  std::vector<int> pools(units.size());
  std::ranges::transform(units, pools.begin(),
                         [](const fsdp::UnitSpec& unit) { return unit.expert_rank.value_or(-1); });
  if (std::ranges::max(pools) < 1) std::ranges::fill(pools, -1);
  return pools;
}

// Every buffer of a pool has the size of its largest unit, which may be a huge embedding. All ranks
// of a stage must choose alike, so this is for the mean over the expert ranks.
bool IsPoolSmaller(int64_t buffers, absl::Span<const fsdp::UnitSpec> units,
                   bool (*shares)(const fsdp::UnitSpec&)) {
  const std::vector<int> pools = PoolsOf(units);
  std::map<int, std::vector<double>> sizes;
  for (size_t i = 0; i < units.size(); ++i) {
    if (!shares(units[i])) continue;
    double& elements = sizes[pools[i]].emplace_back();
    for (const fsdp::ParamSpec& param : units[i].params) {
      elements += std::accumulate(param.shape.begin(), param.shape.end(), 1.0, std::multiplies());
    }
  }
  double saved = 0;
  for (const auto& [pool, own] : sizes) {
    const double pooled =
        static_cast<double>(std::min(buffers, std::ssize(own))) * std::ranges::max(own);
    saved +=
        (std::reduce(own.begin(), own.end()) - pooled) / (pool < 0 ? 1 : sizes.rbegin()->first + 1);
  }
  return saved > 0;
}

bool IsUntied(const fsdp::UnitSpec& unit) { return !unit.tied; }

}  // namespace

int64_t Placement::PeakUnits(absl::Span<const Task> tasks) const {
  const std::vector<int> pools = PoolsOf(units_);
  std::vector<bool> gathered(stages_.size());
  std::map<int, int64_t> held;  // By pool.
  int64_t peak = 0;
  for (const Task& task : tasks) {
    const bool gathers = task.action.kind == Kind::kUnshard;
    if (!MovesWeights(task.action.kind) || gathered[task.local_stage] == gathers) continue;
    gathered[task.local_stage] = gathers;
    for (const fsdp::UnitId unit : stages_[task.local_stage].units) {
      if (units_[unit.value()].tied) continue;
      peak = std::max(peak, held[pools[unit.value()]] += gathers ? 1 : -1);
    }
  }
  return peak;
}

// A stage gives way when another must be gathered, unless a paused backward still needs it. All
// pipelines put these actions in the same places, so the lowered schedule's one order still holds.
std::vector<Placement::Task> Placement::ReshardedBetweenActions() const {
  std::vector<Task> tasks;
  std::vector<bool> gathered(stages_.size());
  std::vector<int> paused(stages_.size());
  int64_t before_receives = 0;  // From there, gathers run while the rank waits for its input.
  for (const Task& task : tasks_) {
    const Kind kind = task.action.kind;
    if (MovesWeights(kind)) continue;
    if (Computes(kind) && !gathered[task.local_stage]) {
      for (int other = 0; other < std::ssize(stages_); ++other) {
        if (!gathered[other] || paused[other] > 0) continue;
        gathered[other] = false;
        tasks.insert(tasks.begin() + before_receives++,
                     {.action = {Kind::kReshard, stages_[other].stage}, .local_stage = other});
      }
      gathered[task.local_stage] = true;
      tasks.insert(tasks.begin() + before_receives, {.action = {Kind::kUnshard, task.action.stage},
                                                     .local_stage = task.local_stage,
                                                     .for_backward = kind != Kind::kForward});
    }
    paused[task.local_stage] += (kind == Kind::kInputGradients) - (kind == Kind::kWeightGradients);
    tasks.push_back(task);
    if (kind != Kind::kReceiveForward && kind != Kind::kReceiveBackward) {
      before_receives = std::ssize(tasks);
    }
  }
  return tasks;
}

void Placement::ChooseResidency() {
  const bool reshards = options_.reduce == fsdp::Reduce::kEveryMicrobatch &&
                        std::ranges::any_of(units_, WantsResharding);
  // With several stages, passes would prefetch units of a stage that is not the next to run. With
  // a split backward, paused passes hold the whole stage anyway.
  const int64_t buffers =
      int64_t{options_.max_open_passes} + options_.prefetch_depth + options_.max_held_units;
  passes_gather_ = reshards && stages_.size() == 1 && !stages_.front().splits_backward &&
                   IsPoolSmaller(buffers, units_, WantsResharding);
  if (passes_gather_) {
    std::erase_if(tasks_, [](const Task& task) { return MovesWeights(task.action.kind); });
    for (fsdp::UnitSpec& unit : units_) {
      unit.reshard_after_forward = unit.reshard_after_backward = WantsResharding(unit);
    }
    return;
  }
  if (reshards) {
    std::vector<Task> tasks = ReshardedBetweenActions();
    if (IsPoolSmaller(PeakUnits(tasks), units_, IsUntied)) tasks_ = std::move(tasks);
  }
  // Units that are all gathered at once get buffers of their own sizes. Otherwise they share a
  // pool.
  const int64_t peak = PeakUnits(tasks_);
  std::vector<Task> all(stages_.size(), {.action = {Kind::kUnshard}});
  for (int stage = 0; stage < std::ssize(all); ++stage) all[stage].local_stage = stage;
  const bool pooled = peak < PeakUnits(all);
  for (fsdp::UnitSpec& unit : units_) {
    unit.reshard_after_forward = unit.reshard_after_backward = pooled;
  }
  options_.prefetch_depth = 0;
  options_.max_held_units = static_cast<int>(std::max<int64_t>(peak - options_.max_open_passes, 0));
}

std::vector<int64_t> Placement::CountGathers() const {
  std::vector<int64_t> gathers(units_.size());
  for (const Task& task : tasks_) {
    const Kind kind = task.action.kind;
    if (passes_gather_ ? !Computes(kind) : kind != Kind::kUnshard) continue;
    for (const fsdp::UnitId id : stages_[task.local_stage].units) {
      const fsdp::UnitSpec& unit = units_[id.value()];
      if (unit.tied || (passes_gather_ && !unit.reshard_after_forward)) {
        gathers[id.value()] = 1;
      } else if (kind != Kind::kBackward || unit.needs_backward()) {
        ++gathers[id.value()];
      }
    }
  }
  return gathers;
}

absl::StatusOr<fsdp::Plan> Placement::PlanShards(const fsdp::PlanShape& shape) const {
  ABSL_ASSIGN_OR_RETURN(fsdp::Plan plan, fsdp::PlanShards(units_, shape, options_));
  const std::vector<int64_t> gathers = CountGathers();
  std::vector<int64_t> uses(units_.size());
  for (const LocalStage& stage : stages_) {
    for (const fsdp::UnitId unit : stage.units) ++uses[unit.value()];
  }
  // Planned as if they were kept, the units that travel alike give the bytes of one gather.
  std::map<std::pair<int64_t, int64_t>, std::vector<fsdp::UnitSpec>> alike;
  for (size_t i = 0; i < units_.size(); ++i) {
    fsdp::UnitSpec& kept = alike[{gathers[i], uses[i]}].emplace_back(units_[i]);
    kept.reshard_after_forward = kept.reshard_after_backward = false;
  }
  fsdp::PlanShape part_shape = shape;
  part_shape.muon_groups.clear();
  fsdp::Options part_options = options_;
  part_options.fp8.statistics = false;
  plan.gather_bytes = 0;
  for (const auto& [counts, units] : alike) {
    ABSL_ASSIGN_OR_RETURN(const fsdp::Plan part, fsdp::PlanShards(units, part_shape, part_options));
    plan.gather_bytes += counts.first * part.gather_bytes;
    if (options_.reduce == fsdp::Reduce::kEveryMicrobatch) {
      plan.reduce_bytes += (counts.second - 1) * part.reduce_bytes;
    }
  }
  return plan;
}

}  // namespace shard8::pipeline
