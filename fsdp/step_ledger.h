#ifndef SHARD8_FSDP_STEP_LEDGER_H_
#define SHARD8_FSDP_STEP_LEDGER_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "fsdp/groups.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/step_summary.h"

namespace shard8::fsdp {

// The host's record of the step that is running: which passes each microbatch has had, and the
// first error.
class StepLedger {
 public:
  StepLedger(const Layout& layout, const Options& options, const Groups& groups);

  void Begin(const StepOptions& options);
  void End() { running_ = false; }

  bool running() const { return running_; }
  // Its divisor is unset only if the real number of contributions is to decide.
  const StepOptions& step() const { return step_; }
  int rounds() const { return static_cast<int>(rounds_.size()); }
  float divisor() const {
    return step_.divisor.value_or(static_cast<float>(step_.global_microbatches));
  }
  const absl::Status& error() const { return error_; }
  const LocalFindings& findings() const { return findings_; }

  absl::Status CheckIsLocal(MicrobatchId microbatch) const;
  bool IsIdle(MicrobatchId microbatch) const {
    return microbatch.value() >= step_.global_microbatches;
  }
  bool MayRunBackward(int unit, MicrobatchId microbatch);
  // A microbatch with no gradient was dropped. One with some owes the rest.
  absl::Status CheckBackwardsComplete() const;

  void NoteForward(int unit, MicrobatchId microbatch) {
    RoundOf(microbatch).forward_ran[unit] = true;
  }
  void NoteBackward(int unit, MicrobatchId microbatch);
  void NoteGradient(int unit, MicrobatchId microbatch) {
    if (IsOwnWork(unit)) RoundOf(microbatch).has_gradients = true;
  }
  void NoteUsed(int param) { findings_.used[param] = true; }
  void NoteIdle() { idled_ = true; }
  // An error if reproducible mode needed the pass to close earlier. `Step::Idle` has no microbatch.
  absl::Status NoteReduced(int unit, std::optional<MicrobatchId> microbatch);
  void NoteError(const absl::Status& status);

  // Adds the likeliest cause to a mismatch in a step whose microbatches are uneven.
  absl::Status Explain(const absl::Status& status) const;
  absl::Status AbortIfError(const absl::Status& status) const {
    return status.ok() ? status : groups_.AbortIfError(Explain(status));
  }

 private:
  struct Round {
    std::vector<bool> forward_ran;  // By unit.
    std::vector<bool> backward_ran;
    bool contributed = false;
    bool has_gradients = false;
  };

  // Whether a backward pass on the unit shows that this rank's microbatch counts. An expert also
  // runs for the tokens of other ranks.
  bool IsOwnWork(int unit) const {
    return !layout_.units[unit].spec.expert_rank.has_value() || !has_dense_backward_;
  }
  Round& RoundOf(MicrobatchId microbatch) {
    return rounds_[microbatch.value() / layout_.mesh.data_ranks];
  }

  const Layout& layout_;
  const Options& options_;
  const Groups& groups_;
  const bool has_dense_backward_;
  bool running_ = false;
  bool idled_ = false;
  StepOptions step_;
  std::vector<Round> rounds_;               // One for each of this rank's microbatches.
  std::vector<MicrobatchId> last_reduced_;  // By unit.
  LocalFindings findings_;
  absl::Status error_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_STEP_LEDGER_H_
