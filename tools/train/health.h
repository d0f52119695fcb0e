#ifndef SHARD8_TOOLS_TRAIN_HEALTH_H_
#define SHARD8_TOOLS_TRAIN_HEALTH_H_

#include <cmath>
#include <cstdint>
#include <optional>

#include "tools/train/records.h"

namespace shard8::train {

// Whether a run is diverging. It sees only what all ranks know, so all ranks judge alike.
//
// A step *trains* unless it is skipped or dead. It is *sound* if its loss is also within the limit.
struct Health {
  // That of a model which finds all tokens equally likely.
  double GuessingLoss() const { return std::log(static_cast<double>(vocab_size)); }
  bool IsGuessing(double loss) const { return std::abs(loss / GuessingLoss() - 1) < 1e-4; }
  bool IsWorseThanGuessing(double loss) const { return loss > 1.5 * GuessingLoss(); }

  bool IsWithinLimit(double loss) const {
    return std::isfinite(loss) &&
           (!IsWorseThanGuessing(loss) || loss <= 2 * first_loss.value_or(0));
  }

  // Before huge weights give NaN, they overflow the norms' sums, which makes every logit and every
  // gradient zero. Such a step is dead.
  bool Trains(const StepMetrics& step) const {
    return !step.skipped && (step.grad_norm > 0 || !IsGuessing(step.loss));
  }

  void Note(const StepMetrics& step) {
    failed_in_a_row = Trains(step) ? 0 : failed_in_a_row + 1;
    if (failed_in_a_row > 0) return;
    has_trained = true;
    if (!first_loss.has_value()) first_loss = step.loss;
    if (IsWithinLimit(step.loss)) last_sound = step.step;
  }

  int64_t vocab_size = 1;
  std::optional<double> first_loss;  // Of the run's first step that trained.
  // The rest is about the steps of this process.
  bool has_trained = false;
  int64_t last_sound = 0;
  int failed_in_a_row = 0;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_HEALTH_H_
