#include "pipeline/generators.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeline/notation.h"
#include "pipeline/timeline.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;
using Actions = std::vector<Action>;

// A rank's forwards and its backwards, each in their order.
struct Passes {
  Actions forwards;
  Actions backwards;

  void Add(int forward_stage, int backward_stage, int first_microbatch, int count) {
    for (int microbatch = first_microbatch; microbatch < first_microbatch + count; ++microbatch) {
      forwards.push_back({kForward, forward_stage, microbatch});
      backwards.push_back({kBackward, backward_stage, microbatch});
    }
  }

  // `lead` forwards, then a forward and a backward in turn, then the remaining backwards.
  Actions Alternate(int lead) const {
    Actions actions;
    const int count = std::ssize(forwards);
    for (int i = 0; i < count + lead; ++i) {
      if (i < count) actions.push_back(forwards[i]);
      if (i >= lead) actions.push_back(backwards[i - lead]);
    }
    return actions;
  }
};

Actions OneStage(int stage, int microbatches, int lead) {
  Passes passes;
  passes.Add(stage, stage, 0, microbatches);
  return passes.Alternate(std::min(lead, microbatches));
}

// Microbatches pass a rank's two stages in groups. A group smaller than the number of ranks could
// not fill the pipeline, so a remainder is spread over the groups instead of forming its own.
Actions Interleaved(int rank, int ranks, int microbatches) {
  const int groups = std::max(1, microbatches / ranks);
  Passes passes;
  int largest = 0;
  for (int group = 0, first = 0; group < groups; ++group) {
    const int size = microbatches / groups + (group < microbatches % groups);
    passes.Add(rank, rank + ranks, first, size);
    passes.Add(rank + ranks, rank, first, size);
    first += size;
    largest = std::max(largest, size);
  }
  return passes.Alternate(std::min(largest + 2 * (ranks - 1 - rank), 2 * microbatches));
}

// 1F1B with each W put off by `rank` microbatches, which brings every rank to the memory of rank 0.
Actions ZeroBubble(int rank, int ranks, int microbatches) {
  Actions actions;
  for (const Action& action : OneStage(rank, microbatches, ranks - 1 - rank)) {
    const int microbatch = action.microbatch;
    if (action.kind == kForward) {
      actions.push_back(action);
      continue;
    }
    actions.push_back({kInputGradients, rank, microbatch});
    if (microbatch >= rank) actions.push_back({kWeightGradients, rank, microbatch - rank});
  }
  for (int microbatch = std::max(0, microbatches - rank); microbatch < microbatches; ++microbatch) {
    actions.push_back({kWeightGradients, rank, microbatch});
  }
  return actions;
}

// A rank's order in a V, without the Ws that follow its last forward. Microbatches go down the
// ranks through the early stages, and come up again through the late ones. In each round, a rank
// runs a forward and a backward of both of its stages, each a fixed number of microbatches ahead of
// the early stage's backward. That backward has microbatch 0 in round 0, which ends the warm-up.
//
// With `paired`, each forward is followed by a whole backward of the rank's other stage, as in
// DualPipeV. That holds one more microbatch than ZB-V, which frees one before each forward.
Actions OrderInV(int rank, int ranks, int microbatches, bool paired) {
  struct Turn {
    int round;
    int place;  // In its round.
    Action action;
  };
  const int late = 2 * ranks - 1 - rank;
  const int below = ranks - 1 - rank;
  const int forward_place = paired ? 0 : 1;
  const int backward_place = 1 - forward_place;
  std::vector<Turn> turns;
  turns.reserve(4 * static_cast<size_t>(microbatches));
  for (int i = 0; i < microbatches; ++i) {
    // The warm-up's early forwards fill the wait for the first microbatch to come up again.
    const int lead = i < late ? late + below : late;
    turns.push_back({i - lead, forward_place, {kForward, rank, i}});
    turns.push_back({i - below, backward_place, {kInputGradients, late, i}});
    turns.push_back({i - ranks, 2 + forward_place, {kForward, late, i}});
    turns.push_back({i, 2 + backward_place, {kInputGradients, rank, i}});
  }
  std::ranges::sort(turns, {}, [](const Turn& turn) { return std::pair(turn.round, turn.place); });

  Actions actions;
  int forwards_left = 2 * microbatches;
  for (const auto& [round, place, action] : turns) {
    actions.push_back(action);
    forwards_left -= action.kind == kForward;
    if (action.kind == kForward || forwards_left == 0) continue;
    if (paired && round >= 0) {
      actions.back().kind = kBackward;
    } else {
      actions.push_back({kWeightGradients, action.stage, action.microbatch});
    }
  }
  return actions;
}

// After a rank's last forward, putting off a W takes no more memory. So those Ws go where the rank
// would be idle, or else at its end, and delay nothing that another rank waits for.
absl::StatusOr<Schedule> ScheduleInV(int ranks, int microbatches, bool paired) {
  Schedule urgent;
  Shape shape = {microbatches, std::vector<int>(2 * static_cast<size_t>(ranks))};
  for (int rank = 0; rank < ranks; ++rank) {
    urgent.ranks.push_back(OrderInV(rank, ranks, microbatches, paired));
    shape.rank_of_stage[rank] = shape.rank_of_stage[2 * ranks - 1 - rank] = rank;
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<TimedAction> timeline, Simulate(urgent, shape));

  struct Row {
    int clock = 0;
    int forwards = 0;
    Actions put_off;
    size_t next = 0;  // In `put_off`.
  };
  std::vector<Row> rows(ranks);
  Schedule schedule = {std::vector<Actions>(ranks)};
  const auto fill = [&](int rank, int until) {
    for (Row& row = rows[rank]; row.next < row.put_off.size() && row.clock < until; ++row.clock) {
      schedule.ranks[rank].push_back(row.put_off[row.next++]);
    }
  };
  for (const auto& [action, rank, start, end] : timeline) {
    fill(rank, start);
    schedule.ranks[rank].push_back(action);
    Row& row = rows[rank];
    row.clock = end;
    row.forwards += action.kind == kForward;
    if (action.kind == kInputGradients && row.forwards == 2 * microbatches) {
      row.put_off.push_back({kWeightGradients, action.stage, action.microbatch});
    }
  }
  for (int rank = 0; rank < ranks; ++rank) fill(rank, std::numeric_limits<int>::max());
  return schedule;
}

Actions OfRank(std::string_view name, int rank, int ranks, int microbatches) {
  if (name == "gpipe") return OneStage(rank, microbatches, microbatches);
  if (name == "1f1b") return OneStage(rank, microbatches, ranks - 1 - rank);
  if (name == "interleaved") return Interleaved(rank, ranks, microbatches);
  return ZeroBubble(rank, ranks, microbatches);
}

}  // namespace

absl::StatusOr<Schedule> Generate(std::string_view name, int ranks, int microbatches) {
  if (std::ranges::count(kScheduleNames, name) == 0) {
    return absl::InvalidArgumentError(absl::StrCat("unknown schedule \"", Escaped(name),
                                                   "\"; use one of ",
                                                   absl::StrJoin(kScheduleNames, ", ")));
  }
  if (ranks < 1 || microbatches < 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        name, " needs at least 1 rank and 1 microbatch, not ", ranks, " and ", microbatches));
  }
  const bool in_v = name == "zero_bubble_v" || name == "dualpipe_v";
  const int64_t stages = int64_t{ranks} * (in_v || name == "interleaved" ? 2 : 1);
  if (stages * microbatches > kMaxStageMicrobatches) {
    return absl::InvalidArgumentError(absl::StrCat(name, " would have ", stages, " stages times ",
                                                   microbatches, " microbatches; the limit is ",
                                                   kMaxStageMicrobatches));
  }
  if (in_v) return ScheduleInV(ranks, microbatches, /*paired=*/name == "dualpipe_v");
  Schedule schedule;
  for (int rank = 0; rank < ranks; ++rank) {
    schedule.ranks.push_back(OfRank(name, rank, ranks, microbatches));
  }
  return schedule;
}

}  // namespace shard8::pipeline
