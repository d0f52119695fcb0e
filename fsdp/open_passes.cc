#include "fsdp/open_passes.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/within.h"

namespace shard8::fsdp {

namespace {

ReshardTrigger ExpectingNothing(const UnitLayout& unit) {
  return {unit, std::vector<int>(unit.params.size()), 0};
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

void OpenPasses::BeginSpan(PassState& pass, std::string_view category) const {
  if (options_.trace == nullptr) return;
  pass.span = options_.trace->Begin(*pass.stream, pass.NoteOf(category));
}

void OpenPasses::EndSpan(const PassState& pass) const {
  if (options_.trace != nullptr) options_.trace->End(*pass.stream, pass.span);
}

void OpenPasses::TraceGatheredBytes(Stream& stream) const {
  if (options_.trace == nullptr) return;
  options_.trace->Count(stream, "gathered bytes", pool_.gathered_bytes());
}

View PassState::GradientOf(int param) const {
  const ParamLayout& place = layout->params[param];
  return gradients->memory.Slice(layout->flats[place.flat].gradient_offset + place.offset,
                                 place.count);
}

OpenPasses::~OpenPasses() {
  for (const auto& pass : open_) pass->owner = nullptr;
}

Fp8Weight OpenPasses::Fp8Param(const PassState& pass, int index) const {
  return {pool_.Fp8Param(pass.unit, index, pass.reads), pool_.scaler(),
          fp8::ProductId(pass.layout->params[index].fp8_layer),
          pass.microbatch_number().value_or(0)};
}

// `max_open_passes` applies to each tied unit, and to the other units of a sharding together.
absl::Status OpenPasses::CheckLimit(int unit) const {
  const UnitLayout& own = layout_.units[unit];
  const auto competes = [&](const auto& pass) {
    const UnitLayout& other = *pass->layout;
    return !pass->paused &&
           (own.spec.tied ? &other == &own : !other.spec.tied && other.sharding == own.sharding);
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

OpenPasses::Opened OpenPasses::Open(UnitId unit, std::optional<MicrobatchId> microbatch,
                                    Stream& stream, std::optional<ReshardTrigger>&& trigger,
                                    const BackwardOptions& options) {
  const bool paused = options.paused;
  if (const UnitLayout& layout = layout_.units[unit.value()]; !layout.held) {
    return absl::InvalidArgumentError(absl::StrCat(
        "unit \"", layout.spec.name, "\" is on expert rank ", layout.spec.expert_rank.value_or(0),
        ", and this is expert rank ", layout_.mesh.expert_rank, "; see ShardManager::Holds"));
  }
  ABSL_RETURN_IF_ERROR(paused ? absl::OkStatus() : CheckLimit(unit.value()));
  auto pass = std::make_shared<PassState>(this, &layout_.units[unit.value()], unit.value(),
                                          microbatch, &stream, std::move(trigger));
  const bool backward = pass->trigger.has_value();
  pass->reads = {.plain = !backward || options.recomputes, .transposed = backward};
  ABSL_RETURN_IF_ERROR(
      ledger_.Explain(pool_.Open(pass->unit, backward ? Direction::kBackward : Direction::kForward,
                                 pass->reads, pass->microbatch_number(), stream)));
  open_.push_back(pass);
  pass->profiler_range = stream.device().BeginRange(pass->layout->spec.name.c_str());
  TraceGatheredBytes(stream);
  BeginSpan(*pass, !backward ? "forward" : paused ? "input gradients" : "backward");
  pass->paused = paused;
  ABSL_RETURN_IF_ERROR(backward && !paused ? TakeGradients(*pass) : absl::OkStatus());
  return pass;
}

absl::Status OpenPasses::TakeGradients(PassState& pass) {
  const absl::StatusOr<GradientBuffer*> gradients = reducer_.Take(pass.unit, *pass.stream);
  pass.gradients = gradients.value_or(nullptr);
  pass.paused = false;
  return ledger_.AbortIfError(gradients.status());
}

absl::Status OpenPasses::Resume(PassState& pass) {
  ABSL_RETURN_IF_ERROR(CheckLimit(pass.unit));
  EndSpan(pass);
  BeginSpan(pass, "weight gradients");
  ABSL_RETURN_IF_ERROR(TakeGradients(pass));
  // If its input gradients were all that it expected, the trigger has fired.
  return pass.released ? SettleGradients(pass) : absl::OkStatus();
}

OpenPasses::Opened OpenPasses::OpenForward(UnitId unit, std::optional<MicrobatchId> microbatch,
                                           Stream& stream) {
  ABSL_RETURN_IF_ERROR(layout_.CheckUnit(unit));
  ABSL_RETURN_IF_ERROR(microbatch ? ledger_.CheckIsLocal(*microbatch) : absl::OkStatus());
  ABSL_ASSIGN_OR_RETURN(auto pass, Open(unit, microbatch, stream, std::nullopt));
  if (microbatch.has_value()) ledger_.NoteForward(unit.value(), *microbatch);
  return pass;
}

OpenPasses::Opened OpenPasses::OpenBackward(UnitId unit, MicrobatchId microbatch, Stream& stream,
                                            const BackwardOptions& options) {
  ABSL_RETURN_IF_ERROR(layout_.CheckUnit(unit));
  ABSL_RETURN_IF_ERROR(ledger_.CheckIsLocal(microbatch));
  const UnitLayout& layout = layout_.units[unit.value()];
  const UnitSpec& spec = layout.spec;
  const auto refuse = [&](std::string_view reason) {
    const PassState pass = {.layout = &layout, .microbatch = microbatch};
    return pass.Locate(absl::InvalidArgumentError(reason));
  };
  const int inputs = options.inputs.value_or(spec.inputs);
  if (inputs < 0 || inputs > kMaxInputs) return refuse("the number of inputs is out of range");
  if (!options.uses.empty() &&
      (options.uses.size() != spec.params.size() || std::ranges::min(options.uses) < 0)) {
    return refuse("`uses` needs a count from 0 for each of the unit's parameters");
  }
  if (!ledger_.MayRunBackward(unit.value(), microbatch)) {
    return refuse("its backward pass has already run; declare repeated use with `uses`");
  }

  const bool idle = ledger_.IsIdle(microbatch) && !spec.expert_rank.has_value();
  ABSL_ASSIGN_OR_RETURN(auto pass, Open(unit, microbatch, stream,
                                        idle ? ExpectingNothing(layout)
                                             : ReshardTrigger(layout, options.uses, inputs),
                                        options));
  ledger_.NoteBackward(unit.value(), microbatch);
  return pass;
}

absl::Status OpenPasses::RunEmpty(Direction direction, Stream& stream) {
  const bool forward = direction == Direction::kForward;
  const auto units = static_cast<int>(layout_.units.size());
  std::vector<std::shared_ptr<PassState>> held;
  for (const bool tied : {true, false}) {
    for (int turn = 0; turn < units; ++turn) {
      const UnitId unit(forward || tied ? turn : units - 1 - turn);
      const UnitLayout& layout = layout_.units[unit.value()];
      if (layout.spec.tied != tied || (!forward && !layout.spec.needs_backward())) continue;
      ABSL_ASSIGN_OR_RETURN(const auto pass,
                            Open(unit, std::nullopt, stream,
                                 forward ? std::nullopt : std::optional(ExpectingNothing(layout))));
      if (tied) held.push_back(pass);
      ABSL_RETURN_IF_ERROR(tied ? absl::OkStatus() : Close(*pass));
    }
  }
  for (; !held.empty(); held.pop_back()) ABSL_RETURN_IF_ERROR(Close(*held.back()));
  return absl::OkStatus();
}

absl::Status OpenPasses::Release(PassState& pass) {
  if (std::exchange(pass.released, true)) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(pool_.Release(pass.unit, *pass.stream));
  return SettleGradients(pass);
}

absl::Status OpenPasses::SettleGradients(PassState& pass) {
  if (pass.gradients == nullptr) return absl::OkStatus();
  for (int param = 0; param < std::ssize(pass.layout->params); ++param) {
    if (pass.trigger->arrivals(param) > 0) {
      ledger_.NoteUsed(pass.layout->first_param + param);
    } else if (pass.layout->Trains(param) && !pass.gradients->accumulates) {
      ABSL_RETURN_IF_ERROR(pass.stream->Zero(pass.GradientOf(param)));
    }
  }
  return pass.gradients->users.Mark(*pass.stream);
}

absl::Status OpenPasses::NoteArrival(PassState& pass) {
  ledger_.NoteGradient(pass.unit, *pass.microbatch);
  if (pass.paused) EndSpan(pass);
  if (!pass.trigger->fired()) return absl::OkStatus();
  if (options_.trace != nullptr) options_.trace->Mark(*pass.stream, pass.NoteOf("trigger"));
  return Release(pass);
}

// The reduction runs even when gradients are missing, so that the ranks stay in step and all learn
// of the error from `Finish`.
absl::Status OpenPasses::CompleteBackward(PassState& pass) {
  if (pass.gradients != nullptr) {
    ABSL_RETURN_IF_ERROR(ledger_.AbortIfError(
        reducer_.Submit(pass.unit, pass.microbatch_number(), *pass.gradients)));
    ABSL_RETURN_IF_ERROR(ledger_.NoteReduced(pass.unit, pass.microbatch));
  }
  if (pass.trigger->fired() || options_.allow_unused) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("backward closed with ",
                                                    pass.trigger->DescribeMissing(),
                                                    "; set allow_unused if that is intended"));
}

absl::Status OpenPasses::Close(PassState& pass) {
  // The other ranks may have resumed theirs, and will reduce it.
  absl::Status status = ledger_.AbortIfError(pass.paused ? Resume(pass) : absl::OkStatus());
  const auto entry = std::ranges::find(open_, &pass, &std::shared_ptr<PassState>::get);
  const std::shared_ptr<PassState> keep_alive = std::move(*entry);
  open_.erase(entry);
  pass.owner = nullptr;
  pass.stream->device().EndRange(pass.profiler_range);
  EndSpan(pass);

  status.Update(ledger_.AbortIfError(Release(pass)));
  pool_.Close(pass.unit);
  TraceGatheredBytes(*pass.stream);
  status.Update(ledger_.AbortIfError(closed_.Mark(*pass.stream)));
  if (status.ok() && pass.trigger.has_value()) status = CompleteBackward(pass);
  status = pass.Locate(status);
  ledger_.NoteError(status);
  return status;
}

void OpenPasses::CloseAll() {
  while (!open_.empty()) Close(*open_.front()).IgnoreError();
}

absl::Status OpenPasses::Drain(Stream& stream) {
  ABSL_RETURN_IF_ERROR(closed_.Guard(stream));
  ABSL_RETURN_IF_ERROR(pool_.Drain(stream));
  TraceGatheredBytes(stream);
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
