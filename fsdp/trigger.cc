#include "fsdp/trigger.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shard8::fsdp {

ReshardTrigger::ReshardTrigger(const UnitSpec& unit, absl::Span<const int> uses, int inputs)
    : unit_(&unit), expected_(params() + inputs, 1), arrived_(expected_.size()) {
  for (int param = 0; param < params(); ++param) {
    const ParamSpec& spec = unit.params[param];
    const int count = uses.empty() ? spec.uses : uses[param];
    expected_[param] = spec.trainable ? count : 0;
  }
  remaining_ = std::accumulate(expected_.begin(), expected_.end(), int64_t{0});
}

std::string ReshardTrigger::NameOf(int index) const {
  return index < params() ? unit_->params[index].name : absl::StrCat("input ", index - params());
}

absl::Status ReshardTrigger::Arrive(int index) {
  if (arrived_[index] == expected_[index]) {
    const bool frozen = index < params() && !unit_->params[index].trainable;
    return absl::FailedPreconditionError(absl::StrCat("surplus gradient for ", NameOf(index),
                                                      frozen ? ", which is frozen" : "",
                                                      ": expected ", expected_[index]));
  }
  ++arrived_[index];
  --remaining_;
  return absl::OkStatus();
}

absl::Status ReshardTrigger::ParamArrived(int param) {
  if (param >= 0 && param < params()) return Arrive(param);
  return absl::InvalidArgumentError(
      absl::StrCat("gradient for unknown parameter ", param, ": the unit has ", params()));
}

absl::Status ReshardTrigger::InputArrived(int input) {
  const int inputs = static_cast<int>(expected_.size()) - params();
  if (input >= 0 && input < inputs) return Arrive(params() + input);
  return absl::InvalidArgumentError(
      absl::StrCat("gradient for unknown input ", input, ": the pass expects ", inputs));
}

std::string ReshardTrigger::DescribeMissing() const {
  std::vector<std::string> names;
  for (int index = 0; index < std::ssize(expected_); ++index) {
    const int missing = expected_[index] - arrived_[index];
    if (missing == 0) continue;
    names.push_back(NameOf(index));
    if (expected_[index] > 1) {
      absl::StrAppend(&names.back(), ": ", missing, " of ", expected_[index]);
    }
  }
  return absl::StrCat(remaining_, remaining_ == 1 ? " gradient" : " gradients", " missing (",
                      absl::StrJoin(names, ", "), ")");
}

}  // namespace shard8::fsdp
