#include "fsdp/step_ledger.h"

#include <algorithm>
#include <climits>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/within.h"

namespace shard8::fsdp {

StepLedger::StepLedger(const Layout& layout, const Options& options, const Groups& groups)
    : layout_(layout),
      options_(options),
      groups_(groups),
      has_dense_backward_(std::ranges::any_of(layout.units, [](const UnitLayout& unit) {
        return !unit.spec.expert_rank.has_value() && unit.spec.needs_backward();
      })) {}

void StepLedger::Begin(const StepOptions& options) {
  running_ = true;
  idled_ = false;
  error_ = absl::OkStatus();
  step_ = options;
  if (groups_.staged) step_.divisor = divisor();
  const std::vector<bool> no_unit(layout_.units.size());
  rounds_.assign(CeilDiv(options.global_microbatches, layout_.mesh.data_ranks), {no_unit, no_unit});
  last_reduced_.assign(layout_.units.size(), MicrobatchId());
  findings_ = {.used = std::vector<bool>(layout_.param_count)};
  // Another stage may use a shared unit without this one's knowing.
  for (const SharedUnit& shared : options_.shared_units) {
    const UnitLayout& unit = layout_.units[shared.unit.value()];
    for (int i = 0; i < std::ssize(unit.params); ++i) {
      findings_.used[unit.first_param + i] = unit.Trains(i);
    }
  }
}

absl::Status StepLedger::CheckIsLocal(MicrobatchId microbatch) const {
  const MeshPlace& mesh = layout_.mesh;
  const int index = microbatch.value();
  if (index >= 0 && index / mesh.data_ranks < rounds() &&
      index % mesh.data_ranks == mesh.data_rank) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("microbatch ", index, " is not one of rank ",
                                                 mesh.data_rank,
                                                 "'s; use Step::local_microbatches"));
}

bool StepLedger::MayRunBackward(int unit, MicrobatchId microbatch) {
  const UnitSpec& spec = layout_.units[unit].spec;
  return !RoundOf(microbatch).backward_ran[unit] || groups_.AllowsRepeats(spec) ||
         (spec.tied && options_.reduce == Reduce::kOnRequest);
}

absl::Status StepLedger::CheckBackwardsComplete() const {
  for (int index = 0; index < std::ssize(rounds_) && !options_.allow_unused; ++index) {
    const Round& round = rounds_[index];
    std::vector<std::string> missing;
    for (size_t unit = 0; unit < layout_.units.size() && round.has_gradients; ++unit) {
      if (round.forward_ran[unit] && !round.backward_ran[unit] &&
          layout_.units[unit].HasGradients()) {
        missing.push_back(layout_.units[unit].spec.name);
      }
    }
    if (missing.empty()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("microbatch ", index * layout_.mesh.data_ranks + layout_.mesh.data_rank,
                     " has gradients, but no backward pass for units that it ran forward (",
                     absl::StrJoin(missing, ", "), "); set allow_unused if that is intended"));
  }
  return absl::OkStatus();
}

void StepLedger::NoteBackward(int unit, MicrobatchId microbatch) {
  Round& round = RoundOf(microbatch);
  round.backward_ran[unit] = true;
  if (IsIdle(microbatch) || !IsOwnWork(unit)) return;
  if (!std::exchange(round.contributed, true)) ++findings_.contributions;
}

absl::Status StepLedger::NoteReduced(int unit, std::optional<MicrobatchId> microbatch) {
  const MicrobatchId turn = microbatch.value_or(MicrobatchId(INT_MAX));
  if (!options_.reproducible || turn >= std::exchange(last_reduced_[unit], turn)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "reproducible mode needs a unit's backward passes to close in the order of their "
      "microbatches");
}

void StepLedger::NoteError(const absl::Status& status) {
  if (status.ok()) return;
  error_.Update(status);
  findings_.failed = true;
}

// The result has lost the tag, so no error is explained twice.
absl::Status StepLedger::Explain(const absl::Status& status) const {
  if (status.ok() || !running_ || step_.global_microbatches % layout_.mesh.data_ranks == 0 ||
      TagOf(status) != comm::kMismatchTag) {
    return status;
  }
  return {status.code(),
          absl::StrCat(
              status.message(),
              idled_ ? "; Step::Idle" : "; a rank with an idle round must call Step::Idle, which",
              " follows the declared order of the units; for another order, open passes on "
              "Step::microbatch(round) in its place")};
}

}  // namespace shard8::fsdp
