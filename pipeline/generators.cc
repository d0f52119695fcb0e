#include "pipeline/generators.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeline/notation.h"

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
  const int64_t stages = int64_t{ranks} * (name == "interleaved" ? 2 : 1);
  if (stages * microbatches > kMaxStageMicrobatches) {
    return absl::InvalidArgumentError(absl::StrCat(name, " would have ", stages, " stages times ",
                                                   microbatches, " microbatches; the limit is ",
                                                   kMaxStageMicrobatches));
  }
  Schedule schedule;
  for (int rank = 0; rank < ranks; ++rank) {
    schedule.ranks.push_back(OfRank(name, rank, ranks, microbatches));
  }
  return schedule;
}

}  // namespace shard8::pipeline
