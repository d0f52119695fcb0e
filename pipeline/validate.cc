#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "pipeline/notation.h"
#include "pipeline/schedule.h"
#include "pipeline/timeline.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;

template <typename... Parts>
absl::Status Refuse(int rank, const Action& action, const Parts&... parts) {
  return absl::InvalidArgumentError(
      absl::StrCat(RankAndRow(rank), ": ", Name(action), " ", parts...));
}

Action As(Action::Kind kind, const Action& action) {
  return {kind, action.stage, action.microbatch};
}

// A set of actions that fit a shape.
class ActionSet {
 public:
  explicit ActionSet(const Shape& shape)
      : microbatches_(shape.microbatches), kinds_(shape.rank_of_stage.size() * microbatches_) {}

  bool Has(const Action& action) const { return kinds_[Index(action)][Bit(action)]; }
  void Add(const Action& action) { kinds_[Index(action)][Bit(action)] = true; }

 private:
  int Index(const Action& action) const { return action.stage * microbatches_ + action.microbatch; }
  static size_t Bit(const Action& action) { return static_cast<size_t>(action.kind); }

  int microbatches_;
  std::vector<std::bitset<kKindNames.size()>> kinds_;
};

// The actions with the largest numbers. Errors name them, since a typing error there makes many
// others seem missing.
struct Extent {
  Action last_stage;
  Action last_microbatch;
};

absl::StatusOr<Extent> FindExtent(const Schedule& schedule) {
  if (schedule.ranks.empty()) return absl::InvalidArgumentError("the schedule has no ranks");
  Extent extent;
  for (int rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
    if (schedule.ranks[rank].empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat(RankAndRow(rank), " has no actions; every rank needs a stage"));
    }
    for (const Action& action : schedule.ranks[rank]) {
      if (action.kind > kReduceGradients) return Refuse(rank, action, "is of no known kind");
      if (action.stage < 0 || action.microbatch < 0) {
        return Refuse(rank, action, "has a negative number");
      }
      if (!HasMicrobatch(action.kind) && action.microbatch != 0) {
        return Refuse(rank, action, "takes no microbatch, but has ", action.microbatch);
      }
      if (action.stage > extent.last_stage.stage) extent.last_stage = action;
      if (action.microbatch > extent.last_microbatch.microbatch) extent.last_microbatch = action;
      const int64_t stages = int64_t{extent.last_stage.stage} + 1;
      const int64_t microbatches = int64_t{extent.last_microbatch.microbatch} + 1;
      if (stages * microbatches > kMaxStageMicrobatches) {
        return Refuse(rank, action, "makes ", stages, " stages times ", microbatches,
                      " microbatches; the limit is ", kMaxStageMicrobatches);
      }
    }
  }
  return extent;
}

absl::StatusOr<Shape> FindShape(const Schedule& schedule, const Extent& extent) {
  Shape shape = {extent.last_microbatch.microbatch + 1,
                 std::vector<int>(extent.last_stage.stage + 1, -1)};
  std::vector<Action> first(shape.rank_of_stage.size());
  for (int rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
    for (const Action& action : schedule.ranks[rank]) {
      int& owner = shape.rank_of_stage[action.stage];
      if (owner < 0) {
        owner = rank;
        first[action.stage] = action;
      } else if (owner != rank) {
        return Refuse(rank, action, "puts stage ", action.stage, " on two ranks, since ",
                      RankAndRow(owner), " has ", Name(first[action.stage]));
      }
    }
  }
  for (int stage = 0; stage < std::ssize(first); ++stage) {
    if (shape.rank_of_stage[stage] >= 0) continue;
    return Refuse(shape.rank_of_stage.back(), extent.last_stage, "needs stage ", stage,
                  ", which is missing from every rank");
  }
  return shape;
}

// Whether a send or receive has a partner on another rank.
bool CrossesRanks(const Action& transfer, const Shape& shape) {
  const bool with_next = transfer.kind == kSendForward || transfer.kind == kReceiveBackward;
  const int other = transfer.stage + (with_next ? 1 : -1);
  return other >= 0 && other < std::ssize(shape.rank_of_stage) &&
         shape.rank_of_stage[other] != shape.rank_of_stage[transfer.stage];
}

// For the stage and microbatch of `forward`.
absl::Status CheckCompute(const ActionSet& written, const Action& forward, const Shape& shape,
                          const Extent& extent) {
  const int rank = shape.rank_of_stage[forward.stage];
  const auto has = [&](Action::Kind kind) { return written.Has(As(kind, forward)); };
  const auto name = [&](Action::Kind kind) { return Name(As(kind, forward)); };
  if (!has(kForward)) {
    const Action& last = extent.last_microbatch;
    if (last.microbatch == 0) return Refuse(rank, forward, "is missing");
    return Refuse(rank, forward, "is missing; every stage runs every microbatch, up to that of ",
                  Name(last), " on ", RankAndRow(shape.rank_of_stage[last.stage]));
  }
  const bool split = has(kInputGradients) || has(kWeightGradients);
  if (has(kBackward) == split) {
    const std::string halves = absl::StrCat(name(kInputGradients), " and ", name(kWeightGradients));
    return Refuse(rank, As(kBackward, forward), split ? "is there with a part of it" : "is missing",
                  "; write either it, or ", halves);
  }
  for (const Action::Kind half : {kInputGradients, kWeightGradients}) {
    if (split && !has(half)) return Refuse(rank, As(half, forward), "is missing");
  }
  return absl::OkStatus();
}

absl::Status CheckEachActionOnce(const Schedule& schedule, const Shape& shape,
                                 const Extent& extent) {
  ActionSet written(shape);
  std::optional<Action> transfer;
  for (int rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
    for (const Action& action : schedule.ranks[rank]) {
      if (action.kind == kUnshard || action.kind == kReshard) continue;
      if (written.Has(action)) return Refuse(rank, action, "is repeated");
      written.Add(action);
      if (!IsTransfer(action.kind)) continue;
      if (!CrossesRanks(action, shape)) {
        return Refuse(rank, action, "has no partner stage on another rank; remove it");
      }
      if (!transfer.has_value()) transfer = action;
    }
  }
  for (int stage = 0; stage < std::ssize(shape.rank_of_stage); ++stage) {
    for (int microbatch = 0; microbatch < shape.microbatches; ++microbatch) {
      ABSL_RETURN_IF_ERROR(CheckCompute(written, {kForward, stage, microbatch}, shape, extent));
      if (!transfer.has_value()) continue;
      for (const auto kind : {kSendForward, kReceiveForward, kSendBackward, kReceiveBackward}) {
        const Action needed = {kind, stage, microbatch};
        if (!CrossesRanks(needed, shape) || written.Has(needed)) continue;
        return Refuse(shape.rank_of_stage[stage], needed, "is missing, though ", Name(*transfer),
                      " is there; write all sends and receives, or none");
      }
    }
  }
  return absl::OkStatus();
}

struct StageState {
  std::optional<Action> gathered_at;  // Its UNSHARD, or the first compute action that implies one.
  bool resharded = false;
  bool reduced = false;
};

absl::Status CheckSharding(int rank, const Action& action, StageState& stage) {
  if (action.kind == kReduceGradients) {
    stage.reduced = true;
  } else if (action.kind == kUnshard) {
    if (stage.gathered_at.has_value()) {
      return Refuse(rank, action, "comes after ", Name(*stage.gathered_at),
                    " with no RESHARD between them");
    }
    stage.gathered_at = action;
    stage.resharded = false;
  } else if (action.kind == kReshard) {
    if (!stage.gathered_at.has_value()) {
      return Refuse(rank, action, stage.resharded ? "is repeated" : "comes first",
                    ", with no UNSHARD before it");
    }
    stage.gathered_at.reset();
    stage.resharded = true;
  } else if (IsCompute(action.kind)) {
    if (stage.resharded) {
      return Refuse(rank, action, "comes after ", Name(As(kReshard, action)),
                    " with no UNSHARD between them");
    }
    if (stage.reduced) {
      return Refuse(rank, As(kReduceGradients, action), "comes before ", Name(action),
                    "; move it after the stage's last B or W");
    }
    if (!stage.gathered_at.has_value()) stage.gathered_at = action;
  }
  return absl::OkStatus();
}

absl::Status CheckOrderWithinStages(const Schedule& schedule, const Shape& shape) {
  ActionSet done(shape);
  std::vector<StageState> stages(shape.rank_of_stage.size());
  for (int rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
    for (const Action& action : schedule.ranks[rank]) {
      ABSL_RETURN_IF_ERROR(CheckSharding(rank, action, stages[action.stage]));
      done.Add(action);
      if (!IsCompute(action.kind) || action.kind == kForward) continue;
      const Action needed =
          As(action.kind == kWeightGradients ? kInputGradients : kForward, action);
      if (!done.Has(needed)) {
        return Refuse(rank, action, "comes before ", Name(needed), ", which it needs");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Shape> Validate(const Schedule& schedule) {
  ABSL_ASSIGN_OR_RETURN(const Extent extent, FindExtent(schedule));
  ABSL_ASSIGN_OR_RETURN(Shape shape, FindShape(schedule, extent));
  ABSL_RETURN_IF_ERROR(CheckEachActionOnce(schedule, shape, extent));
  ABSL_RETURN_IF_ERROR(CheckOrderWithinStages(schedule, shape));
  ABSL_RETURN_IF_ERROR(Simulate(schedule, shape).status());
  return shape;
}

}  // namespace shard8::pipeline
