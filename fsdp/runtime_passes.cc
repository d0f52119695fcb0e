// The life of a pass: open, release of its weights, close.

#include <algorithm>
#include <climits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/within.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {

namespace {

ReshardTrigger ExpectingNothing(const UnitSpec& spec) {
  return {spec, std::vector<int>(spec.params.size()), 0};
}

}  // namespace

std::string PassState::Where() const {
  std::string where = absl::StrCat("unit \"", layout->spec.name, "\"");
  if (microbatch.has_value()) absl::StrAppend(&where, ", microbatch ", *microbatch);
  return where;
}

absl::Status PassState::Locate(const absl::Status& status) const {
  return status.ok() ? status : Within(Where(), status);
}

std::optional<int> PassState::microbatch_number() const {
  return microbatch.has_value() ? std::optional(microbatch->value()) : std::nullopt;
}

Trace::Note PassState::NoteOf(std::string_view category) const {
  return {std::string(category), absl::StrCat(category, " ", layout->spec.name),
          microbatch_number()};
}

void Runtime::BeginSpan(PassState& pass, std::string_view category) const {
  if (options_.trace == nullptr) return;
  pass.span = options_.trace->Begin(*pass.stream, pass.NoteOf(category));
}

void Runtime::EndSpan(const PassState& pass) const {
  if (options_.trace != nullptr) options_.trace->End(*pass.stream, pass.span);
}

void Runtime::TraceGatheredBytes(Stream& stream) const {
  if (options_.trace == nullptr) return;
  options_.trace->Count(stream, "gathered bytes", pool_->gathered_bytes());
}

View PassState::GradientOf(int param) const {
  const ParamLayout& place = layout->params[param];
  return gradients->memory.view().Slice(layout->flats[place.flat].gradient_offset + place.offset,
                                        place.count);
}

absl::Status Runtime::CheckOpening(UnitId unit, std::optional<MicrobatchId> microbatch,
                                   const Stream& stream) const {
  ABSL_RETURN_IF_ERROR(CheckUnit(unit));
  ABSL_RETURN_IF_ERROR(CheckAccess(stream));
  if (microbatch.has_value()) {
    const int index = microbatch->value();
    if (index < 0 || index / mesh_.data_size() >= std::ssize(step_->rounds) ||
        index % mesh_.data_size() != mesh_.data_rank()) {
      return absl::InvalidArgumentError(absl::StrCat("microbatch ", index, " is not one of rank ",
                                                     mesh_.data_rank(),
                                                     "'s; use Step::local_microbatches"));
    }
  }
  return absl::OkStatus();
}

// Each tied unit has room of its own, and all others share theirs.
absl::Status Runtime::CheckRoom(int unit) const {
  const bool tied = layout_.units[unit].spec.tied;
  const auto competes = [&](const auto& pass) {
    return !pass->paused && (tied ? pass->unit == unit : !pass->layout->spec.tied);
  };
  if (std::ranges::count_if(open_, competes) < options_.max_open_passes) {
    return absl::OkStatus();
  }
  const std::string holders = absl::StrJoin(
      open_, "; ", [](std::string* out, const auto& pass) { out->append(pass->Where()); });
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot open a pass on unit \"", layout_.units[unit].spec.name, "\" beside ",
                   holders, "; close one or raise max_open_passes"));
}

Runtime::OpenPass Runtime::Open(UnitId unit, std::optional<MicrobatchId> microbatch, Stream& stream,
                                std::optional<ReshardTrigger> trigger, bool paused) {
  ABSL_RETURN_IF_ERROR(paused ? absl::OkStatus() : CheckRoom(unit.value()));
  auto pass = std::make_shared<PassState>(this, &layout_.units[unit.value()], unit.value(),
                                          microbatch, &stream, std::move(trigger));
  const bool backward = pass->trigger.has_value();
  ABSL_RETURN_IF_ERROR(
      SuggestIdle(pool_->Open(pass->unit, backward ? Direction::kBackward : Direction::kForward,
                              pass->microbatch_number(), stream)));
  open_.push_back(pass);
  pass->profiler_range = device_.BeginRange(pass->layout->spec.name.c_str());
  TraceGatheredBytes(stream);
  BeginSpan(*pass, !backward ? "forward" : paused ? "input gradients" : "backward");
  pass->paused = paused;
  ABSL_RETURN_IF_ERROR(backward && !paused ? TakeGradients(*pass) : absl::OkStatus());
  return pass;
}

absl::Status Runtime::TakeGradients(PassState& pass) {
  const absl::StatusOr<GradientBuffer*> gradients = reducer_->Take(pass.unit, *pass.stream);
  pass.gradients = gradients.value_or(nullptr);
  pass.paused = false;
  return AbortIfError(gradients.status());
}

absl::Status Runtime::Resume(PassState& pass) {
  ABSL_RETURN_IF_ERROR(CheckRoom(pass.unit));
  EndSpan(pass);
  BeginSpan(pass, "weight gradients");
  ABSL_RETURN_IF_ERROR(TakeGradients(pass));
  // If its input gradients were all that it expected, the trigger has fired.
  return pass.released ? SettleGradients(pass) : absl::OkStatus();
}

Runtime::OpenPass Runtime::OpenForward(UnitId unit, std::optional<MicrobatchId> microbatch,
                                       Stream& stream) {
  ABSL_RETURN_IF_ERROR(CheckOpening(unit, microbatch, stream));
  ABSL_ASSIGN_OR_RETURN(auto pass, Open(unit, microbatch, stream, std::nullopt));
  if (microbatch.has_value()) RoundOf(*microbatch).forward_ran[unit.value()] = true;
  return pass;
}

Runtime::OpenPass Runtime::OpenBackward(UnitId unit, MicrobatchId microbatch, Stream& stream,
                                        const BackwardOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckOpening(unit, microbatch, stream));
  const UnitSpec& spec = layout_.units[unit.value()].spec;
  const auto refuse = [&](std::string_view reason) {
    const PassState pass = {.layout = &layout_.units[unit.value()], .microbatch = microbatch};
    return pass.Locate(absl::InvalidArgumentError(reason));
  };
  const int inputs = options.inputs.value_or(spec.inputs);
  if (inputs < 0 || inputs > kMaxInputs) return refuse("the number of inputs is out of range");
  if (!options.uses.empty() &&
      (options.uses.size() != spec.params.size() || std::ranges::min(options.uses) < 0)) {
    return refuse("`uses` needs a count from 0 for each of the unit's parameters");
  }
  Round& round = RoundOf(microbatch);
  auto ran = round.backward_ran[unit.value()];
  if (ran && !(spec.tied && options_.reduce == Reduce::kOnRequest)) {
    return refuse("its backward pass has already run; declare repeated use with `uses`");
  }

  const bool idle = microbatch.value() >= step_->options.global_microbatches;
  ABSL_ASSIGN_OR_RETURN(
      auto pass, Open(unit, microbatch, stream,
                      idle ? ExpectingNothing(spec) : ReshardTrigger(spec, options.uses, inputs),
                      options.paused));
  ran = true;
  if (!idle && !std::exchange(round.contributed, true)) ++step_->findings.contributions;
  return pass;
}

absl::Status Runtime::Replay(Direction direction, Stream& stream) {
  const bool forward = direction == Direction::kForward;
  const auto units = static_cast<int>(layout_.units.size());
  std::vector<std::shared_ptr<PassState>> held;
  for (const bool tied : {true, false}) {
    for (int turn = 0; turn < units; ++turn) {
      const UnitId unit(forward || tied ? turn : units - 1 - turn);
      const UnitSpec& spec = layout_.units[unit.value()].spec;
      if (spec.tied != tied || (!forward && !spec.needs_backward())) continue;
      ABSL_RETURN_IF_ERROR(CheckOpening(unit, std::nullopt, stream));
      ABSL_ASSIGN_OR_RETURN(const auto pass,
                            Open(unit, std::nullopt, stream,
                                 forward ? std::nullopt : std::optional(ExpectingNothing(spec))));
      if (tied) held.push_back(pass);
      ABSL_RETURN_IF_ERROR(tied ? absl::OkStatus() : Close(*pass));
    }
  }
  for (; !held.empty(); held.pop_back()) ABSL_RETURN_IF_ERROR(Close(*held.back()));
  return absl::OkStatus();
}

absl::Status Runtime::Idle(Stream& stream) {
  step_->idled = true;
  ABSL_RETURN_IF_ERROR(Replay(Direction::kForward, stream));
  return Replay(Direction::kBackward, stream);
}

absl::Status Runtime::Release(PassState& pass) {
  if (std::exchange(pass.released, true)) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(pool_->Release(pass.unit, *pass.stream));
  return SettleGradients(pass);
}

absl::Status Runtime::SettleGradients(PassState& pass) {
  if (pass.gradients == nullptr) return absl::OkStatus();
  for (int param = 0; param < std::ssize(pass.layout->params); ++param) {
    if (pass.trigger->arrivals(param) > 0) {
      step_->findings.used[pass.layout->first_param + param] = true;
    } else if (pass.layout->spec.params[param].trainable) {
      ABSL_RETURN_IF_ERROR(pass.stream->Zero(pass.GradientOf(param)));
    }
  }
  return pass.gradients->users.Mark(*pass.stream);
}

absl::Status Runtime::NoteArrival(PassState& pass) {
  RoundOf(*pass.microbatch).has_gradients = true;
  if (pass.paused) EndSpan(pass);
  if (!pass.trigger->fired()) return absl::OkStatus();
  if (options_.trace != nullptr) options_.trace->Mark(*pass.stream, pass.NoteOf("trigger"));
  return Release(pass);
}

// The reduction runs even when gradients are missing, so that the ranks stay in step and all learn
// of the error from `Finish`.
absl::Status Runtime::CompleteBackward(PassState& pass) {
  if (pass.gradients != nullptr) {
    ABSL_RETURN_IF_ERROR(
        AbortIfError(reducer_->Submit(pass.unit, pass.microbatch_number(), *pass.gradients)));
    // The round of `Idle` comes last.
    const MicrobatchId microbatch = pass.microbatch.value_or(MicrobatchId(INT_MAX));
    if (options_.reproducible &&
        microbatch < std::exchange(step_->last_closed[pass.unit], microbatch)) {
      return absl::FailedPreconditionError(
          "reproducible mode needs a unit's backward passes to close in the order of their "
          "microbatches");
    }
  }
  if (pass.trigger->fired() || options_.allow_unused) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("backward closed with ",
                                                    pass.trigger->DescribeMissing(),
                                                    "; set allow_unused if that is intended"));
}

Runtime::Round& Runtime::RoundOf(MicrobatchId microbatch) {
  return step_->rounds[microbatch.value() / mesh_.data_size()];
}

// A microbatch with no gradient was dropped. One with some owes the rest.
absl::Status Runtime::CheckBackwardsComplete() const {
  for (int index = 0; index < std::ssize(step_->rounds) && !options_.allow_unused; ++index) {
    const Round& round = step_->rounds[index];
    std::vector<std::string> missing;
    for (size_t unit = 0; unit < layout_.units.size() && round.has_gradients; ++unit) {
      if (round.forward_ran[unit] && !round.backward_ran[unit] &&
          layout_.units[unit].gradient_count > 0) {
        missing.push_back(layout_.units[unit].spec.name);
      }
    }
    if (missing.empty()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("microbatch ", index * mesh_.data_size() + mesh_.data_rank(),
                     " has gradients, but no backward pass for units that it ran forward (",
                     absl::StrJoin(missing, ", "), "); set allow_unused if that is intended"));
  }
  return absl::OkStatus();
}

absl::Status Runtime::Close(PassState& pass) {
  // The other ranks may have resumed theirs, and will reduce it.
  absl::Status status = AbortIfError(pass.paused ? Resume(pass) : absl::OkStatus());
  const auto entry = std::ranges::find(open_, &pass, &std::shared_ptr<PassState>::get);
  const std::shared_ptr<PassState> keep_alive = std::move(*entry);
  open_.erase(entry);
  pass.runtime = nullptr;
  device_.EndRange(pass.profiler_range);
  EndSpan(pass);

  status.Update(AbortIfError(Release(pass)));
  pool_->Close(pass.unit);
  TraceGatheredBytes(*pass.stream);
  status.Update(AbortIfError(closed_passes_.Mark(*pass.stream)));
  if (status.ok() && pass.trigger.has_value()) status = CompleteBackward(pass);
  status = pass.Locate(status);
  if (step_.has_value()) step_->error.Update(status);
  return status;
}

}  // namespace shard8::fsdp
