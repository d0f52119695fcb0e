#include "fsdp/pass.h"

#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "fsdp/open_passes.h"

namespace shard8::fsdp {

const fp8::Recipe& Fp8Weight::recipe() const {
  static const absl::NoDestructor<fp8::Recipe> kDefault;
  return scaler == nullptr ? *kDefault : scaler->products()[product.value()].recipe;
}

Pass::Pass(std::shared_ptr<PassState> state) : state_(std::move(state)) {}

Pass& Pass::operator=(Pass&& other) noexcept {
  if (this == &other) return *this;
  Close().IgnoreError();
  state_ = std::move(other.state_);
  return *this;
}

Pass::~Pass() { Close().IgnoreError(); }

bool Pass::IsOpen() const { return state_ != nullptr && state_->owner != nullptr; }

bool Pass::CanRead(int index) const {
  return IsOpen() && !state_->released && index >= 0 && index < std::ssize(state_->layout->params);
}

View Pass::param(int index) const {
  return CanRead(index) ? state_->owner->Param(*state_, index) : View{};
}

Fp8Weight Pass::fp8_weight(int index) const {
  if (!CanRead(index) || state_->layout->params[index].fp8_layer < 0) return {};
  return state_->owner->Fp8Param(*state_, index);
}

Gradient Pass::grad(int index) const {
  if (!CanRead(index) || state_->gradients == nullptr || !state_->layout->Trains(index)) {
    return {};
  }
  return {state_->GradientOf(index),
          state_->gradients->accumulates || state_->trigger->arrivals(index) > 0};
}

absl::Status Pass::CheckBackward() const {
  if (!IsOpen()) return absl::FailedPreconditionError("a gradient arrived for a closed pass");
  if (state_->trigger.has_value()) return absl::OkStatus();
  return state_->Locate(absl::FailedPreconditionError("a gradient arrived in a forward pass"));
}

absl::Status Pass::Resume() {
  if (IsOpen() && state_->paused) return state_->owner->Resume(*state_);
  return absl::FailedPreconditionError("only a paused pass can be resumed");
}

absl::Status Pass::GradReady(int index) {
  ABSL_RETURN_IF_ERROR(CheckBackward());
  if (state_->paused) {
    return state_->Locate(absl::FailedPreconditionError(
        "a parameter's gradient arrived in a paused pass; resume it first"));
  }
  ABSL_RETURN_IF_ERROR(state_->Locate(state_->trigger->ParamArrived(index)));
  return state_->owner->NoteArrival(*state_);
}

absl::Status Pass::InputGradReady(int input) {
  ABSL_RETURN_IF_ERROR(CheckBackward());
  ABSL_RETURN_IF_ERROR(state_->Locate(state_->trigger->InputArrived(input)));
  return state_->owner->NoteArrival(*state_);
}

absl::Status Pass::Close() { return IsOpen() ? state_->owner->Close(*state_) : absl::OkStatus(); }

}  // namespace shard8::fsdp
