#include "fsdp/runtime.h"

#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "fsdp/agreement.h"

namespace shard8::fsdp {
namespace {

constexpr int kMaxMicrobatches = 1 << 20;

}  // namespace

Runtime::Runtime(Layout layout, Options options, Groups groups, Device* device)
    : layout_(std::move(layout)),
      options_(std::move(options)),
      groups_(std::move(groups)),
      arena_(device),
      store_(layout_, options_, groups_, arena_),
      pool_(layout_, options_, groups_, store_, arena_),
      reducer_(layout_, options_, groups_, store_, arena_),
      summary_(layout_, options_, groups_, store_, arena_),
      ledger_(layout_, options_, groups_),
      passes_(layout_, options_, pool_, reducer_, ledger_) {}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(const comm::Mesh& mesh,
                                                         absl::Span<const UnitSpec> units,
                                                         const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckMesh(mesh));
  const Groups groups = Groups::Of(mesh, options);
  absl::StatusOr<Layout> layout = Layout::Create(units, groups.Place(), options);
  absl::Status status = CheckMeshFor(mesh, options, std::ssize(units));
  status.Update(layout.status());
  ABSL_RETURN_IF_ERROR(ShareRefusal(*groups.mesh.world, "the model", status));
  comm::Communicator::JoinFailures(groups.all);
  ABSL_RETURN_IF_ERROR(groups.AbortIfError(CheckSameModel(groups, *layout, options)));
  auto runtime = std::make_unique<Runtime>(*std::move(layout), options, groups, &groups.device());
  ABSL_RETURN_IF_ERROR(groups.AbortIfError(runtime->Start()));
  return runtime;
}

absl::Status Runtime::Start() {
  ABSL_RETURN_IF_ERROR(arena_.status());
  for (Stream** stream : {&options_.gather_stream, &options_.reduce_stream}) {
    if (*stream != nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(own_streams_.emplace_back(), groups_.device().CreateHighPriorityStream());
    *stream = own_streams_.back().get();
  }
  ABSL_RETURN_IF_ERROR(store_.Start(*options_.gather_stream, options_.fp8));
  ABSL_RETURN_IF_ERROR(pool_.Start());
  ABSL_RETURN_IF_ERROR(reducer_.Start());
  ABSL_RETURN_IF_ERROR(summary_.Start());
  return CastIfSpread();
}

// A cast may take a collective for the weights' amaxes, and otherwise waits for the next gather.
// Ranks beyond the shard group do not gather at the same points, so with them it cannot wait.
absl::Status Runtime::CastIfSpread() {
  if (groups_.weights == groups_.mesh.shard || layout_.fp8_layers == 0) return absl::OkStatus();
  return store_.Refresh(*options_.gather_stream);
}

absl::Status Runtime::CheckAccess(const Stream& stream) const {
  if (&stream.device() != &options_.gather_stream->device()) {
    return absl::InvalidArgumentError("the stream belongs to another device");
  }
  if (!accessing_) return absl::OkStatus();
  return absl::FailedPreconditionError("a ShardReader or a ShardWriter is open; close it first");
}

absl::Status Runtime::Unshard(UnitId unit) {
  ABSL_RETURN_IF_ERROR(layout_.CheckUnit(unit));
  ABSL_RETURN_IF_ERROR(CheckAccess(*options_.gather_stream));
  return pool_.Unshard(unit.value());
}

absl::Status Runtime::BeginAccess(Stream& stream) {
  ABSL_RETURN_IF_ERROR(CheckAccess(stream));
  if (ledger_.running() || !passes_.empty()) {
    return absl::FailedPreconditionError(
        "weights cannot be read or written during a step or a pass; finish or close it first");
  }
  ABSL_RETURN_IF_ERROR(pool_.Drain(stream));
  ABSL_RETURN_IF_ERROR(store_.Guard(stream));
  accessing_ = true;
  return absl::OkStatus();
}

absl::Status Runtime::EndAccess(Stream& stream, std::optional<Written> written) {
  accessing_ = false;
  if (written.has_value()) store_.MarkWritten(*written);
  ABSL_RETURN_IF_ERROR(store_.MarkUse(stream));
  if (!written.has_value()) return absl::OkStatus();
  // After a reader, only weights whose scales are known can be stale, and those take no collective.
  ABSL_RETURN_IF_ERROR(written == Written::kNone ? absl::OkStatus() : AbortIfError(CastIfSpread()));
  return AbortIfError(pool_.RenewHeldUnits());
}

absl::Status Runtime::SetRecipePhase(int phase, Stream& stream) {
  ABSL_RETURN_IF_ERROR(
      groups_.mesh.world->CheckAgreement({{"the recipe phase", absl::StrCat(phase)}}));
  if (phase < 0) {
    return absl::InvalidArgumentError(absl::StrCat("recipe phases count from 0, not ", phase));
  }
  ABSL_RETURN_IF_ERROR(BeginAccess(stream));
  absl::Status status = AbortIfError(store_.SetPhase(stream, phase));
  status.Update(EndAccess(stream, Written::kAll));
  return status;
}

absl::Status Runtime::SetFrozen(absl::Span<const int> params) {
  if (ledger_.running()) {
    return absl::FailedPreconditionError(
        "parameters cannot be frozen during a step; finish it first");
  }
  comm::Communicator& world = *groups_.mesh.world;
  ABSL_RETURN_IF_ERROR(ShareRefusal(world, "the frozen parameters", layout_.CheckFrozen(params)));
  ABSL_RETURN_IF_ERROR(ShareRefusal(world, "the frozen parameters",
                                    CheckSameFrozen(groups_, layout_, options_, params)));
  layout_.SetFrozen(params);
  return absl::OkStatus();
}

absl::Status Runtime::BeginStep(const StepOptions& options) {
  if (ledger_.running()) {
    return absl::FailedPreconditionError("a step is already running; finish it first");
  }
  ABSL_RETURN_IF_ERROR(CheckAccess(*options_.gather_stream));
  if (options.global_microbatches < 1 || options.global_microbatches > kMaxMicrobatches) {
    return absl::InvalidArgumentError(
        absl::StrFormat("global_microbatches must be from 1 to %d, not %d", kMaxMicrobatches,
                        options.global_microbatches));
  }
  if (const float divisor = options.divisor.value_or(1); !std::isfinite(divisor) || divisor <= 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the divisor must be positive and finite, not %g", divisor));
  }
  // The step's weight amaxes come from this cast, even on a rank that opens no pass.
  ABSL_RETURN_IF_ERROR(AbortIfError(store_.Refresh(*options_.gather_stream)));
  ledger_.Begin(options);
  summary_.Begin(ledger_.divisor());
  reducer_.Begin(ledger_.rounds(), ledger_.divisor());
  return absl::OkStatus();
}

absl::Status Runtime::Idle(Stream& stream) {
  if (layout_.mesh.expert_ranks > 1) {
    return absl::FailedPreconditionError(
        "Step::Idle cannot run this rank's experts for the tokens of other ranks; run the round "
        "yourself, with passes on Step::microbatch(round) and no tokens");
  }
  ledger_.NoteIdle();
  ABSL_RETURN_IF_ERROR(CheckAccess(stream));
  ABSL_RETURN_IF_ERROR(passes_.RunEmpty(Direction::kForward, stream));
  return passes_.RunEmpty(Direction::kBackward, stream);
}

absl::Status Runtime::ReduceGradients(UnitId unit) {
  ABSL_RETURN_IF_ERROR(layout_.CheckUnit(unit));
  return AbortIfError(reducer_.Flush(unit.value()));
}

absl::StatusOr<GlobalFindings> Runtime::EndStep(Stream& stream, View sums) {
  ABSL_RETURN_IF_ERROR(CheckAccess(stream));
  if (!sums.empty() && (sums.dtype != DType::kF32 || sums.count > StepSummary::kMaxSums)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a step sums at most %d FP32 values, not %d %s", StepSummary::kMaxSums,
                        sums.count, Name(sums.dtype)));
  }
  passes_.CloseAll();
  ledger_.NoteError(ledger_.CheckBackwardsComplete());
  ABSL_RETURN_IF_ERROR(store_.Guard(stream));
  ABSL_RETURN_IF_ERROR(passes_.Drain(stream));
  ABSL_RETURN_IF_ERROR(reducer_.Finish(stream));
  Trace* trace = options_.trace;
  const Trace::SpanId span = trace ? trace->Begin(stream, {"step", "the end of a step"}) : 0;
  absl::StatusOr<GlobalFindings> global =
      summary_.Share(stream, ledger_.findings(), sums, reducer_.late_divisors());
  if (trace != nullptr) trace->End(stream, span);
  return global;
}

// The gradients were divided by the nominal number, before any rank knew the real one.
absl::Status Runtime::SettleDivisor(Stream& stream, GlobalFindings& global) {
  StepResult& result = global.result;
  const bool counts = !ledger_.step().divisor.has_value() && result.contributions > 0;
  result.divisor = global.divisor.value_or(counts ? static_cast<float>(result.contributions)
                                                  : ledger_.divisor());
  if (result.divisor == ledger_.divisor()) return absl::OkStatus();
  const float share = result.divisor / ledger_.divisor();
  result.grad_norm /= share;
  const bool divides = std::isfinite(share) && share > 0;
  result.finite = result.finite && divides && std::isfinite(result.grad_norm);
  if (!divides) return absl::OkStatus();
  const View gradients = store_.all_gradients();
  ABSL_RETURN_IF_ERROR(store_.kernels().DivideAndCast(stream, gradients, share, gradients));
  return store_.MarkUse(stream);
}

absl::StatusOr<StepResult> Runtime::FinishStep(Stream& stream, View sums) {
  absl::StatusOr<GlobalFindings> global = EndStep(stream, sums);
  last_step_.finite = false;  // The gradients that it describes are gone.
  if (!global.ok()) {
    ledger_.NoteError(global.status());
    absl::Status error = AbortIfError(ledger_.error());
    AbandonStep();
    return error;
  }
  ledger_.End();
  ABSL_RETURN_IF_ERROR(ledger_.error());
  if (global->failed_ranks > 0) {
    return absl::AbortedError(absl::StrFormat("the step failed on %d other rank%s",
                                              global->failed_ranks,
                                              global->failed_ranks == 1 ? "" : "s"));
  }
  StepResult& result = global->result;
  ABSL_RETURN_IF_ERROR(SettleDivisor(stream, *global));
  result.number = last_step_.number + 1;
  result.finite_steps = last_step_.finite_steps + (result.finite ? 1 : 0);
  last_step_ = result;
  return std::move(result);
}

void Runtime::AbandonStep() {
  AbortIfError(absl::AbortedError(absl::StrCat(
                   "its step was destroyed before Finish",
                   ledger_.error().ok() ? "" : ", after: ", ledger_.error().message())))
      .IgnoreError();
  passes_.CloseAll();
  last_step_.finite = false;
  ledger_.End();
}

}  // namespace shard8::fsdp
