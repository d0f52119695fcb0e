#include <vector>

#include "absl/status/status_macros.h"
#include "pipeline/notation.h"
#include "pipeline/schedule.h"
#include "pipeline/timeline.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;
using Actions = std::vector<Action>;

// What is written for one stage. Only its own rank's list touches it.
struct StageSummary {
  int paused = 0;  // Microbatches between their I and their W.
  bool started = false;
  bool gathered = false;
  bool reduced = false;
  size_t last_compute = 0;  // Indices into the list that `Kept` returns.
  size_t last_action = 0;
};

// Drops transfers, and each RESHARD that would take the weights from a paused backward, with the
// UNSHARD after it. Adds each stage's first UNSHARD where that is missing.
Actions Kept(const Actions& written, std::vector<StageSummary>& stages) {
  Actions kept;
  size_t previous_compute = 0;
  for (const Action& action : written) {
    StageSummary& stage = stages[action.stage];
    const bool moves_weights = action.kind == kUnshard || action.kind == kReshard;
    if (IsTransfer(action.kind) || (moves_weights && stage.paused > 0)) continue;
    if (!stage.started && action.kind != kUnshard) {
      // The gather can then run during the previous compute action.
      kept.insert(kept.begin() + previous_compute, {kUnshard, action.stage});
      ++previous_compute;
    }
    stage.started = true;
    if (IsCompute(action.kind)) previous_compute = kept.size();
    stage.paused += (action.kind == kInputGradients) - (action.kind == kWeightGradients);
    kept.push_back(action);
  }
  return kept;
}

// Adds each stage's REDUCE_GRAD and last RESHARD where they are missing.
Actions Finished(const Actions& kept, std::vector<StageSummary>& stages) {
  for (size_t i = 0; i < kept.size(); ++i) {
    StageSummary& stage = stages[kept[i].stage];
    stage.last_action = i;
    if (IsCompute(kept[i].kind)) stage.last_compute = i;
    if (kept[i].kind == kUnshard) stage.gathered = true;
    if (kept[i].kind == kReshard) stage.gathered = false;
    if (kept[i].kind == kReduceGradients) stage.reduced = true;
  }
  Actions finished;
  for (size_t i = 0; i < kept.size(); ++i) {
    const int id = kept[i].stage;
    const StageSummary& stage = stages[id];
    finished.push_back(kept[i]);
    if (i == stage.last_compute && !stage.reduced) finished.push_back({kReduceGradients, id});
    if (i == stage.last_action && stage.gathered) finished.push_back({kReshard, id});
  }
  return finished;
}

// Appends to both ranks at once, which makes the timeline's order the global one.
void AddTransfer(const TimedAction& producer, const Shape& shape, Schedule& lowered) {
  const auto [kind, from, microbatch] = producer.action;
  if (kind == kWeightGradients) return;
  const bool forward = kind == kForward;
  const int to = from + (forward ? 1 : -1);
  if (to < 0 || to == std::ssize(shape.rank_of_stage)) return;
  const int receiver = shape.rank_of_stage[to];
  if (receiver == producer.rank) return;
  lowered.ranks[producer.rank].push_back(
      {forward ? kSendForward : kSendBackward, from, microbatch});
  lowered.ranks[receiver].push_back({forward ? kReceiveForward : kReceiveBackward, to, microbatch});
}

}  // namespace

absl::StatusOr<Schedule> Lower(const Schedule& schedule) {
  ABSL_ASSIGN_OR_RETURN(const CheckedSchedule checked, CheckedSchedule::Create(schedule));
  return checked.lowered();
}

absl::StatusOr<CheckedSchedule> CheckedSchedule::Create(const Schedule& schedule) {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, Validate(schedule));
  ABSL_ASSIGN_OR_RETURN(const std::vector<TimedAction> timeline, Simulate(schedule, shape));
  std::vector<StageSummary> stages(shape.rank_of_stage.size());
  std::vector<Actions> local;
  local.reserve(schedule.ranks.size());
  for (const Actions& written : schedule.ranks) {
    local.push_back(Finished(Kept(written, stages), stages));
  }

  Schedule lowered = {std::vector<Actions>(local.size())};
  std::vector<size_t> next(local.size());
  // Gathers and reductions go before the receives around them, to start while the rank waits.
  const auto copy_up_to_compute = [&](size_t rank) {
    while (next[rank] < local[rank].size() && !IsCompute(local[rank][next[rank]].kind)) {
      lowered.ranks[rank].push_back(local[rank][next[rank]++]);
    }
  };
  for (size_t rank = 0; rank < local.size(); ++rank) copy_up_to_compute(rank);
  for (const TimedAction& timed : timeline) {
    lowered.ranks[timed.rank].push_back(timed.action);
    ++next[timed.rank];
    AddTransfer(timed, shape, lowered);
    copy_up_to_compute(timed.rank);
  }
  return CheckedSchedule(schedule, std::move(lowered), shape);
}

}  // namespace shard8::pipeline
