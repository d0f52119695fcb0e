#include "pipeline/timeline.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pipeline/notation.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;

constexpr int kMaxWaitsNamed = 8;

class Simulation {
 public:
  Simulation(const Schedule& schedule, const Shape& shape)
      : schedule_(schedule),
        shape_(shape),
        next_(schedule.ranks.size()),
        clock_(schedule.ranks.size()),
        ends_(2 * shape.rank_of_stage.size() * shape.microbatches) {}

  absl::StatusOr<std::vector<TimedAction>> Run() && {
    awake_.resize(next_.size());
    std::iota(awake_.begin(), awake_.end(), 0);
    while (!awake_.empty()) {
      const int rank = awake_.back();
      awake_.pop_back();
      Advance(rank);
    }
    for (int rank = 0; rank < std::ssize(next_); ++rank) {
      if (next_[rank] < schedule_.ranks[rank].size()) return Deadlock(rank);
    }
    std::ranges::sort(timeline_, {}, [](const auto& at) { return std::pair(at.end, at.rank); });
    return std::move(timeline_);
  }

 private:
  // The same pass on the stage `steps` further along its direction, if there is one.
  std::optional<Action> Along(Action action, int steps) const {
    if (action.kind == kWeightGradients) return std::nullopt;
    action.stage += action.kind == kForward ? steps : -steps;
    if (action.stage < 0 || action.stage >= std::ssize(shape_.rank_of_stage)) return std::nullopt;
    return action;
  }

  // B and I share a slot, since either yields the gradient that the previous stage waits for.
  int Slot(const Action& action) const {
    return 2 * (action.stage * shape_.microbatches + action.microbatch) + (action.kind != kForward);
  }

  // Runs a rank until it ends or has to wait.
  void Advance(int rank) {
    const std::vector<Action>& actions = schedule_.ranks[rank];
    for (; next_[rank] < actions.size(); ++next_[rank]) {
      const Action& action = actions[next_[rank]];
      if (!IsCompute(action.kind)) continue;
      int start = clock_[rank];
      if (const std::optional<Action> source = Along(action, -1)) {
        if (ends_[Slot(*source)] == 0) return;
        start = std::max(start, ends_[Slot(*source)]);
      }
      clock_[rank] = start + (action.kind == kBackward ? 2 : 1);
      timeline_.push_back({action, rank, start, clock_[rank]});
      if (action.kind != kWeightGradients) ends_[Slot(action)] = clock_[rank];
      if (const std::optional<Action> consumer = Along(action, 1)) {
        awake_.push_back(shape_.rank_of_stage[consumer->stage]);
      }
    }
  }

  const Action& StuckAt(int rank) const { return schedule_.ranks[rank][next_[rank]]; }
  Action Awaited(int rank) const { return *Along(StuckAt(rank), -1); }
  int Blocker(int rank) const { return shape_.rank_of_stage[Awaited(rank).stage]; }

  // Names only the ranks that wait in a circle: the others are stuck because of them.
  absl::Status Deadlock(int first) const {
    for (std::vector<bool> seen(next_.size()); !seen[first]; first = Blocker(first)) {
      seen[first] = true;
    }
    std::string message = "deadlock: ";
    int rank = first;
    for (int named = 0; named < kMaxWaitsNamed; ++named) {
      Action awaited = Awaited(rank);
      if (awaited.kind != kForward) {
        awaited.kind = kBackward;
        if (std::ranges::count(schedule_.ranks[Blocker(rank)], awaited) == 0) {
          awaited.kind = kInputGradients;
        }
      }
      absl::StrAppend(&message, RankAndRow(rank), " waits at ", Name(StuckAt(rank)), " for ",
                      Name(awaited), ", which rank ", Blocker(rank), " runs after ",
                      Name(StuckAt(Blocker(rank))), "; ");
      rank = Blocker(rank);
      if (rank == first) break;
    }
    if (rank != first) message += "and so on in a circle; ";
    return absl::InvalidArgumentError(message + "move an awaited action earlier");
  }

  const Schedule& schedule_;
  const Shape& shape_;
  std::vector<size_t> next_;  // By rank.
  std::vector<int> clock_;    // By rank.
  std::vector<int> ends_;     // By slot; 0 until it has run.
  std::vector<int> awake_;    // Ranks that may be able to go on.
  std::vector<TimedAction> timeline_;
};

}  // namespace

absl::StatusOr<std::vector<TimedAction>> Simulate(const Schedule& schedule, const Shape& shape) {
  return Simulation(schedule, shape).Run();
}

}  // namespace shard8::pipeline
