#ifndef SHARD8_FSDP_STEP_H_
#define SHARD8_FSDP_STEP_H_

#include <vector>

#include "absl/status/statusor.h"
#include "device/stream.h"
#include "fsdp/options.h"
#include "fsdp/pass.h"
#include "fsdp/results.h"
#include "fsdp/spec.h"

namespace shard8::fsdp {

class Runtime;

// Not thread-safe. The manager must outlive it.
//
// The microbatches whose gradients add up to one optimizer step. Every call is collective: all
// ranks open and close passes on the same units in the same order, each with its own microbatches.
class Step {
 public:
  Step(Step&& other) noexcept;
  Step& operator=(Step&&) = delete;
  // Without `Finish` this aborts the communicator, since the other ranks would wait in vain.
  ~Step();

  const std::vector<MicrobatchId>& local_microbatches() const { return local_microbatches_; }

  // The most microbatches that any rank has.
  int rounds() const { return rounds_; }

  // Whether this rank has one microbatch fewer than that, and so calls `Idle` after its own.
  bool has_idle_round() const { return std::ssize(local_microbatches_) < rounds_; }

  // This rank's microbatch in a round. In a round where it has none, this is past the step's last,
  // and its backward passes expect nothing and add zeros. A schedule that is not the plain order
  // opens and closes those in place of calling `Idle`. Passes on experts expect their gradients as
  // in any other round, since other ranks send them tokens.
  MicrobatchId microbatch(int round) const { return MicrobatchId(round * data_size_ + data_rank_); }

  // See `UnitSpec::needs_backward`.
  bool NeedsBackward(UnitId unit) const;

  // Gathers the unit if need be, and prefetches the next ones. A microbatch may be dropped after
  // its forward passes. Once it has a gradient, it owes a backward pass for each trainable unit it
  // ran.
  absl::StatusOr<Pass> Forward(UnitId unit, MicrobatchId microbatch, Stream& stream);

  // The same in reverse, with a gradient buffer and a trigger. Once for each unit and microbatch,
  // except that in a pipeline or under `Reduce::kOnRequest` each user of a tied unit may have a
  // pass of its own. To compute weight gradients later than input gradients, open it paused and
  // keep it.
  absl::StatusOr<Pass> Backward(UnitId unit, MicrobatchId microbatch, Stream& stream,
                                const BackwardOptions& options = {});

  // Joins a round without a microbatch: all units forward and then backward, with zero gradients.
  // It takes the units in their declared order, so the other ranks must too. It cannot run this
  // rank's experts, so an expert group of several ranks refuses it.
  absl::Status Idle(Stream& stream);

  // Under `Reduce::kOncePerStep`, starts reducing what the unit's closed passes have added up. That
  // otherwise happens when its last round closes, or in `Finish`. Under `kOnRequest` it is the
  // unit's one reduction, so none of its backward passes may follow.
  absl::Status ReduceGradients(UnitId unit);

  // For a divisor that is known only after the forward passes, such as a count of unmasked tokens.
  // It is local: if any rank adds a term, the sum of all terms replaces `StepOptions::divisor`, and
  // the norm follows. The ranks of a tensor group add the same, which counts once; in a pipeline,
  // add a microbatch's term in only one stage. A sum of zero makes the step not `finite`.
  absl::Status AddToDivisor(float term);
  // The same for one FP32 value in device memory, which is read on `stream`.
  absl::Status AddToDivisor(Stream& stream, View term);

  // Closes open passes, completes the reductions, updates the FP8 scales and waits for the device.
  // `sums` is up to 256 floats in device memory, such as a loss, to add over all ranks of the mesh.
  // An error in any rank's pass is an error on all ranks, and so are collectives that differed
  // between ranks.
  absl::StatusOr<StepResult> Finish(Stream& stream, View sums = {});

 private:
  friend class ShardManager;

  Step(Runtime& runtime, int global_microbatches);

  absl::Status CheckRunning() const;

  Runtime* runtime_;  // Null once finished.
  std::vector<MicrobatchId> local_microbatches_;
  int data_rank_;
  int data_size_;
  int rounds_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_STEP_H_
