#include "fsdp/trigger.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shard8::fsdp {

ReshardTrigger::ReshardTrigger(const UnitLayout& unit, absl::Span<const int> uses, int inputs)
    : unit_(&unit), counts_(params() + inputs), remaining_(inputs) {
  for (int param = 0; param < params(); ++param) {
    const int count = uses.empty() ? unit.spec.params[param].uses : uses[param];
    counts_[param].expected = unit.Trains(param) ? count : 0;
    remaining_ += counts_[param].expected;
  }
}

std::string ReshardTrigger::NameOf(int index) const {
  return index < params() ? unit_->spec.params[index].name
                          : absl::StrCat("input ", index - params());
}

absl::Status ReshardTrigger::Arrive(int index) {
  auto& [expected, arrived] = counts_[index];
  if (arrived == expected) {
    const bool frozen = index < params() && !unit_->Trains(index);
    return absl::FailedPreconditionError(absl::StrCat("surplus gradient for ", NameOf(index),
                                                      frozen ? ", which is frozen" : "",
                                                      ": expected ", expected));
  }
  ++arrived;
  --remaining_;
  return absl::OkStatus();
}

absl::Status ReshardTrigger::ParamArrived(int param) {
  if (param >= 0 && param < params()) return Arrive(param);
  return absl::InvalidArgumentError(
      absl::StrCat("gradient for unknown parameter ", param, ": the unit has ", params()));
}

absl::Status ReshardTrigger::InputArrived(int input) {
  const int inputs = static_cast<int>(counts_.size()) - params();
  if (input >= 0 && input < inputs) return Arrive(params() + input);
  return absl::InvalidArgumentError(
      absl::StrCat("gradient for unknown input ", input, ": the pass expects ", inputs));
}

std::string ReshardTrigger::DescribeMissing() const {
  std::vector<std::string> names;
  for (int index = 0; index < std::ssize(counts_); ++index) {
    const auto [expected, arrived] = counts_[index];
    const int missing = expected - arrived;
    if (missing == 0) continue;
    names.push_back(NameOf(index));
    if (expected > 1) {
      absl::StrAppend(&names.back(), ": ", missing, " of ", expected);
    }
  }
  return absl::StrCat(remaining_, remaining_ == 1 ? " gradient" : " gradients", " missing (",
                      absl::StrJoin(names, ", "), ")");
}

}  // namespace shard8::fsdp
