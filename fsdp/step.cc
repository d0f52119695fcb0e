#include "fsdp/step.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {

Step::Step(Runtime& runtime, int global_microbatches)
    : runtime_(&runtime),
      data_rank_(runtime.mesh().data_rank()),
      data_size_(runtime.mesh().data_size()),
      rounds_(static_cast<int>(CeilDiv(global_microbatches, data_size_))) {
  for (int index = data_rank_; index < global_microbatches; index += data_size_) {
    local_microbatches_.emplace_back(index);
  }
}

Step::Step(Step&& other) noexcept
    : runtime_(std::exchange(other.runtime_, nullptr)),
      local_microbatches_(std::move(other.local_microbatches_)),
      data_rank_(other.data_rank_),
      data_size_(other.data_size_),
      rounds_(other.rounds_) {}

Step::~Step() {
  if (runtime_ != nullptr) runtime_->AbandonStep();
}

absl::Status Step::CheckRunning() const {
  return runtime_ != nullptr ? absl::OkStatus()
                             : absl::FailedPreconditionError("the step has already finished");
}

absl::StatusOr<Pass> Step::Forward(UnitId unit, MicrobatchId microbatch, Stream& stream) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  ABSL_RETURN_IF_ERROR(runtime_->CheckAccess(stream));
  ABSL_ASSIGN_OR_RETURN(auto state, runtime_->passes().OpenForward(unit, microbatch, stream));
  return Pass(std::move(state));
}

absl::StatusOr<Pass> Step::Backward(UnitId unit, MicrobatchId microbatch, Stream& stream,
                                    const BackwardOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  ABSL_RETURN_IF_ERROR(runtime_->CheckAccess(stream));
  ABSL_ASSIGN_OR_RETURN(auto state,
                        runtime_->passes().OpenBackward(unit, microbatch, stream, options));
  return Pass(std::move(state));
}

absl::Status Step::Idle(Stream& stream) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  return runtime_->Idle(stream);
}

absl::Status Step::ReduceGradients(UnitId unit) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  return runtime_->ReduceGradients(unit);
}

absl::Status Step::AddToDivisor(float term) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  return runtime_->summary().AddToDivisor(term);
}

absl::Status Step::AddToDivisor(Stream& stream, View term) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  ABSL_RETURN_IF_ERROR(runtime_->CheckAccess(stream));
  return runtime_->summary().AddToDivisor(stream, term);
}

bool Step::NeedsBackward(UnitId unit) const {
  return runtime_ != nullptr && runtime_->layout().CheckUnit(unit).ok() &&
         runtime_->layout().units[unit.value()].spec.needs_backward();
}

absl::StatusOr<StepResult> Step::Finish(Stream& stream, View sums) {
  ABSL_RETURN_IF_ERROR(CheckRunning());
  return std::exchange(runtime_, nullptr)->FinishStep(stream, sums);
}

}  // namespace shard8::fsdp
