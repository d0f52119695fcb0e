#ifndef SHARD8_TOOLS_TRAIN_LOOP_HEALTH_H_
#define SHARD8_TOOLS_TRAIN_LOOP_HEALTH_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "tools/train/output/records.h"

namespace shard8::train {

// Whether a run is diverging. It sees only what all ranks know, so all ranks judge alike.
//
// A step *trains* unless it is skipped or dead. It is *sound* if its loss is also within the limit,
// and so is the smoothed loss: one lucky batch says little about a model.
struct Health {
  // That of a model which finds all tokens equally likely.
  double GuessingLoss() const { return std::log(static_cast<double>(vocab_size)); }

  // Infinite until a step has trained on this data.
  double Limit() const { return allow_high_loss ? INFINITY : std::max(GuessingLoss(), 1.5 * best); }
  bool IsWithinLimit(double loss) const { return std::isfinite(loss) && loss <= Limit(); }

  // Before huge weights give NaN, they swamp the norms and the gradients vanish. A step is dead if
  // there is a loss to lower, but its whole gradient is about as small as AdamW's epsilon.
  static bool Trains(const StepMetrics& step) {
    return !step.skipped && (step.grad_norm > 1e-7 || step.loss < 0.1);
  }

  void Note(const StepMetrics& step) {
    if (step.counts_nothing()) {  // The model is the one that the previous step left.
      if (last_sound == step.step - 1) last_sound = step.step;
      return;
    }
    failed_in_a_row = Trains(step) ? 0 : failed_in_a_row + 1;
    if (failed_in_a_row > 0) return;
    has_trained = true;
    // Without the clamp, one huge loss would count for a hundred steps.
    const double loss = std::min(step.loss, 2 * Limit());
    smoothed = std::isfinite(smoothed) ? smoothed + (loss - smoothed) / 10 : loss;
    best = std::min(best, smoothed);
    if (IsWithinLimit(step.loss) && IsWithinLimit(smoothed)) last_sound = step.step;
  }

  int64_t vocab_size = 1;
  bool allow_high_loss = false;
  // Checkpoints carry these two: a moving average of the loss, and its lowest value on this data.
  double smoothed = INFINITY;
  double best = INFINITY;
  // The rest is about the steps of this process.
  bool has_trained = false;
  int64_t last_sound = 0;
  int failed_in_a_row = 0;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_HEALTH_H_
