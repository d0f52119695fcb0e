#include "fsdp/libtorch/driver.h"

#include <algorithm>
#include <utility>

#include "ATen/ops/from_blob.h"
#include "absl/strings/str_cat.h"
#include "c10/core/GradMode.h"
#include "fsdp/libtorch/errors.h"

namespace shard8::fsdp::libtorch::internal {
namespace {

std::string WhyAbsent(const UnitSpec& unit, const ParamSpec& param, bool root) {
  const std::string where =
      root ? "inside ShardedModel::Forward, Evaluate and Backward"
           : absl::StrCat("while unit \"", unit.name, "\" is called, and in that call's backward");
  return absl::StrCat(
      "parameter \"", param.name, "\" is sharded, and ",
      IsFp8(param.dtype) ? "only its Fp8Linear can use it" : absl::StrCat("has data only ", where),
      "; ShardedModel::GatherParameter returns a copy");
}

void Store(const at::Tensor& gradient, const Gradient& place) {
  const at::Tensor flat = at::from_blob(place.view.data, gradient.sizes(), at::kFloat);
  if (place.accumulate) {
    flat.add_(gradient);
  } else if (gradient.is_sparse()) {
    flat.zero_().add_(gradient);
  } else {
    flat.copy_(gradient);
  }
}

}  // namespace

Driver::Driver(ShardManager& shards, Stream& stream, const Inventory& inventory)
    : shards_(shards), stream_(stream), has_root_(inventory.has_root) {
  units_.reserve(inventory.units.size());
  for (const FoundUnit& found : inventory.units) {
    const auto unit = static_cast<int>(units_.size());
    UnitState& state = units_.emplace_back(found.spec, std::vector<Param>(), found.borrowed);
    for (size_t i = 0; i < found.params.size(); ++i) {
      const at::Tensor& tensor = found.params[i];
      Loan loan(tensor.sizes(), tensor.scalar_type(),
                WhyAbsent(found.spec, found.spec.params[i], IsRoot(unit)));
      tensor.mutable_grad().reset();
      tensor.set_data(loan.tensor());
      state.params.emplace_back(tensor, std::move(loan));
    }
    (found.spec.tied ? forward_route_.tied : forward_route_.order).push_back(unit);
    if (!found.spec.needs_backward()) continue;
    (found.spec.tied ? backward_route_.tied : backward_route_.order).push_back(unit);
  }
  std::ranges::reverse(backward_route_.order);
}

void Driver::Lend(int unit, const Pass& pass) {
  UnitState& state = units_[unit];
  for (int i = 0; i < std::ssize(state.params); ++i) {
    if (!IsFp8(state.spec.params[i].dtype)) state.params[i].loan.Lend(pass.param(i));
  }
  state.lent = true;
}

void Driver::Withdraw(int unit) {
  if (!std::exchange(units_[unit].lent, false)) return;
  for (Param& param : units_[unit].params) {
    param.loan.Withdraw();
    if (param.tap) RouteGradient(param.tensor, param.tap = {});
  }
}

void Driver::Reset() {
  for (int unit = 0; unit < std::ssize(units_); ++unit) Withdraw(unit);
  cursor_.reset();
  tape_.reset();
  waiting_.clear();
  backward_ = false;
}

bool Driver::Recording() const { return tape_ != nullptr && c10::GradMode::is_enabled(); }

at::Tensor Driver::RunForward(std::function<Pass(int)> open, absl::FunctionRef<at::Tensor()> body) {
  cursor_.emplace(forward_route_, std::move(open), [this](int unit) { Withdraw(unit); });
  cursor_->Start();
  if (has_root_) BeginCall(0, *cursor_->Find(0));
  at::Tensor result = body();
  if (has_root_) {
    CheckParameters(0);
    if (IsParameterView(0, result)) result = result.clone();
  }
  cursor_->Drain();
  cursor_.reset();
  return result;
}

at::Tensor Driver::Evaluate(absl::FunctionRef<at::Tensor()> body) {
  const c10::NoGradGuard no_grad;
  return RunForward([this](int unit) { return OrThrow(shards_.Evaluate(UnitId(unit), stream_)); },
                    body);
}

at::Tensor Driver::Forward(Step& step, MicrobatchId microbatch,
                           absl::FunctionRef<at::Tensor()> body) {
  tape_ = std::make_shared<Tape>(this, microbatch, std::vector<Tape::Tally>(units_.size()));
  waiting_[microbatch] = tape_;
  at::Tensor result = RunForward(
      [&](int unit) { return OrThrow(step.Forward(UnitId(unit), microbatch, stream_)); }, body);
  // Even a constant, from a rank that skipped every unit, tells `Backward` its microbatch.
  if (Recording() && result.defined() && result.is_floating_point()) {
    result = Tapped({tape_}, result);
  }
  tape_.reset();
  return result;
}

void Driver::BeginCall(int unit, const Pass& pass) {
  UnitState& state = units_[unit];
  for (Param& param : state.params) param.version = param.tensor._version();
  CheckParameters(unit);
  Lend(unit, pass);
  if (!Recording()) return;
  ++tape_->units[unit].calls;
  for (int i = 0; i < std::ssize(state.params); ++i) {
    Param& param = state.params[i];
    if (!state.spec.params[i].trainable) continue;
    param.tap = NewTap({tape_, Tag::Kind::kParam, unit, i}, param.tensor);
    RouteGradient(param.tensor, param.tap);
  }
  // To this unit a tied weight is an input: its own weights are read until that gradient exists.
  for (const int index : state.borrowed) {
    const at::Tensor& tensor = units_[0].params[index].tensor;
    RouteGradient(tensor, state.borrowed_taps.emplace_back(NewTap(*TagInput(unit), tensor)));
  }
}

void Driver::CheckParameters(int unit) const {
  const UnitState& state = units_[unit];
  for (size_t i = 0; i < state.params.size(); ++i) {
    const Param& param = state.params[i];
    const ParamSpec& spec = state.spec.params[i];
    TORCH_CHECK(param.tensor.requires_grad() == spec.trainable, "parameter \"", spec.name,
                "\" was frozen or thawed after it was sharded; do that before");
    TORCH_CHECK(param.loan.Backs(param.tensor) && param.tensor._version() == param.version,
                "parameter \"", spec.name, "\" was changed after it was sharded; ",
                "only ShardedModel::StepOptimizer and a checkpoint may do that");
  }
}

void Driver::Enter(int unit) {
  TORCH_CHECK(in_pass() && !backward_, "unit \"", NameOf(unit),
              "\" is sharded; call it inside ShardedModel::Forward or Evaluate");
  TORCH_CHECK(!calling_.has_value(), "unit \"", NameOf(unit), "\" was called inside unit \"",
              NameOf(*calling_), "\", but units do not nest");
  const Pass* pass = cursor_->MoveTo(unit);
  TORCH_CHECK(pass != nullptr, "unit \"", NameOf(unit), "\" was called after a later one; ",
              "register units in the order of their calls, and for a module that is called at ",
              "several places, set UnitSpec::tied or leave it unwrapped");
  BeginCall(unit, *pass);
  calling_ = unit;
}

void Driver::Leave(int unit) {
  calling_.reset();
  Withdraw(unit);
  UnitState& state = units_[unit];
  for (const int index : state.borrowed) {
    RouteGradient(units_[0].params[index].tensor, units_[0].params[index].tap);
  }
  state.borrowed_taps.clear();
}

std::optional<Tag> Driver::TagInput(int unit) {
  if (!Recording()) return std::nullopt;
  TORCH_CHECK(units_[unit].spec.needs_backward(), "unit \"", NameOf(unit),
              "\" has an input that needs a gradient, but its UnitSpec::inputs is 0");
  return Tag{tape_, Tag::Kind::kInput, unit, tape_->units[unit].inputs++};
}

std::optional<Tag> Driver::TagOutput(int unit) const {
  if (!Recording() || !units_[unit].spec.needs_backward()) return std::nullopt;
  return Tag{tape_, Tag::Kind::kOutput, unit};
}

bool Driver::IsParameterView(int unit, const at::Tensor& tensor) const {
  return std::ranges::any_of(units_[unit].params,
                             [&](const Param& param) { return param.loan.Backs(tensor); });
}

Pass Driver::OpenBackward(Step& step, int unit) {
  const Tape::Tally& tally = tape_->units[unit];
  const std::vector<int> uses(units_[unit].params.size(), tally.calls);
  // Nothing shows the root's inputs, so one that arrives at the end stands for them.
  Pass pass = OrThrow(step.Backward(UnitId(unit), tape_->microbatch, stream_,
                                    {.inputs = IsRoot(unit) ? 1 : tally.inputs, .uses = uses}));
  if (tally.calls > 0) Lend(unit, pass);
  return pass;
}

void Driver::Backward(Step& step, const at::Tensor& loss, bool retain_graph) {
  tape_ = FindTape(loss);
  TORCH_CHECK(tape_->driver == this, "the loss comes from another ShardedModel");
  waiting_.erase(tape_->microbatch);
  backward_ = true;
  cursor_.emplace(
      backward_route_, [&](int unit) { return OpenBackward(step, unit); },
      [this](int unit) { Withdraw(unit); });
  cursor_->Start();
  loss.backward({}, retain_graph);
  CheckNoStrayGradients();
  if (Pass* root = has_root_ ? cursor_->Find(0) : nullptr; root != nullptr) {
    Withdraw(0);
    OrThrow(root->InputGradReady(0));
  }
  cursor_->Drain();
  cursor_.reset();
  tape_.reset();
  backward_ = false;
}

void Driver::Arrive(const Tape& tape, const Tag& tag, const at::Tensor& gradient) {
  TORCH_CHECK(backward_, "a gradient reached a sharded model outside its backward pass; call ",
              "ShardedModel::Backward(loss) on every rank in place of loss.backward()");
  TORCH_CHECK(&tape == tape_.get(), "the loss depends on microbatches ", tape_->microbatch.value(),
              " and ", tape.microbatch.value(), "; give each a Backward of its own");
  if (tag.kind == Tag::Kind::kResult) return;
  Pass* pass = cursor_->MoveTo(tag.unit);
  TORCH_CHECK(pass != nullptr, "unit \"", NameOf(tag.unit), "\", microbatch ",
              tape.microbatch.value(), ": a gradient arrived after that of an earlier unit; ",
              "build the whole graph of a microbatch on its rank's thread");
  if (tag.kind == Tag::Kind::kInput) {
    OrThrow(pass->InputGradReady(tag.index));
  } else if (tag.kind == Tag::Kind::kParam && gradient.defined()) {
    if (const Gradient place = pass->grad(tag.index); !place.view.empty()) Store(gradient, place);
    OrThrow(pass->GradReady(tag.index));
  }
  const bool fired = pass->param(0).empty();
  if (fired) Withdraw(tag.unit);
}

// A use that no call saw gets one of libtorch's own accumulators, whose gradient nobody reduces.
void Driver::CheckNoStrayGradients() const {
  for (const UnitState& state : units_) {
    for (size_t i = 0; i < state.params.size(); ++i) {
      TORCH_CHECK(!state.params[i].tensor.grad().defined(), "parameter \"",
                  state.spec.params[i].name, "\" got a gradient from outside the calls of unit \"",
                  state.spec.name, "\", as from a view made earlier or from recomputation");
    }
  }
}

const Pass& Driver::PassWithFp8Weight(int unit, int param) {
  TORCH_CHECK(units_[unit].lent, "the FP8 weight \"", units_[unit].spec.params[param].name,
              "\" is not gathered; use it only while unit \"", NameOf(unit), "\" runs");
  return *cursor_->Find(unit);
}

}  // namespace shard8::fsdp::libtorch::internal
