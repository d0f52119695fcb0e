// Set-up, writes and steps. Passes are in runtime_passes.cc.

#include "fsdp/runtime.h"

#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "fsdp/agreement.h"

namespace shard8::fsdp {
namespace {

constexpr int kMaxMicrobatches = 1 << 20;

comm::Mesh Completed(comm::Mesh mesh) {
  if (mesh.data == nullptr) mesh.data = mesh.shard;
  if (mesh.world == nullptr) mesh.world = mesh.data;
  return mesh;
}

absl::Status CheckMesh(const comm::Mesh& mesh) {
  if (mesh.shard == nullptr) return absl::InvalidArgumentError("the mesh has no shard group");
  if (mesh.data == nullptr ? mesh.replicate != nullptr : mesh.data->size() != mesh.data_size()) {
    return absl::InvalidArgumentError("the mesh's `data` must hold every shard of every replica");
  }
  if (mesh.pipeline == nullptr && Completed(mesh).world != Completed(mesh).data) {
    return absl::InvalidArgumentError(
        "without a `pipeline`, the mesh's `world` must be its `data`");
  }
  if (mesh.pipeline != nullptr &&
      (mesh.world == nullptr || mesh.world->size() != mesh.pipeline->size() * mesh.data_size())) {
    return absl::InvalidArgumentError(
        "the mesh's `world` must hold every rank of its `pipeline`'s stages");
  }
  return absl::OkStatus();
}

absl::Status Check(const comm::Mesh& mesh, int64_t units, const Options& options) {
  if (options.reproducible && mesh.pipeline != nullptr) {
    return absl::InvalidArgumentError("reproducible mode refuses a pipeline");
  }
  const auto elsewhere = [&](const auto* part) {
    return part != nullptr && &part->device() != &mesh.shard->device();
  };
  if (elsewhere(mesh.replicate) || elsewhere(mesh.data) || elsewhere(mesh.pipeline) ||
      elsewhere(mesh.world) || elsewhere(options.gather_stream) ||
      elsewhere(options.reduce_stream)) {
    return absl::InvalidArgumentError("a group or a borrowed stream belongs to another device");
  }
  for (const auto& [unit, holders] : options.shared_units) {
    if (mesh.pipeline == nullptr || holders == nullptr || unit.value() < 0 ||
        unit.value() >= units) {
      return absl::InvalidArgumentError(
          "a shared unit needs a pipeline, its holders, and to exist");
    }
  }
  return CheckOptions(options, mesh.data_size() / mesh.shard->size());
}

}  // namespace

Runtime::Runtime(const comm::Mesh& mesh, Layout layout, Options options)
    : mesh_(Completed(mesh)),
      device_(mesh.shard->device()),
      layout_(std::move(layout)),
      options_(std::move(options)) {}

Runtime::~Runtime() {
  for (const auto& pass : open_) pass->runtime = nullptr;
}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(const comm::Mesh& mesh,
                                                         absl::Span<const UnitSpec> units,
                                                         const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckMesh(mesh));
  absl::StatusOr<Layout> layout = Layout::Create(units, mesh.shard->size());
  absl::Status refusal = Check(mesh, std::ssize(units), options);
  refusal.Update(layout.status());
  ABSL_RETURN_IF_ERROR(ShareRefusal(*Completed(mesh).world, refusal));
  std::unique_ptr<Runtime> runtime(new Runtime(mesh, *std::move(layout), options));
  ABSL_RETURN_IF_ERROR(runtime->AbortIfError(runtime->Allocate()));
  return runtime;
}

absl::Status Runtime::Allocate() {
  comm::Communicator::JoinFailures(GroupsOf(mesh_, options_));
  ABSL_RETURN_IF_ERROR(CheckSameModel(mesh_, layout_, options_));
  for (Stream** stream : {&options_.gather_stream, &options_.reduce_stream}) {
    if (*stream != nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(own_streams_.emplace_back(), device_.CreateStream());
    *stream = own_streams_.back().get();
  }
  Stream& gather_stream = *options_.gather_stream;
  ABSL_ASSIGN_OR_RETURN(store_,
                        ShardStore::Create(gather_stream, layout_, *mesh_.shard, options_.fp8));
  ABSL_ASSIGN_OR_RETURN(
      pool_, GatherPool::Create(gather_stream, layout_, *store_, *mesh_.shard, options_));
  ABSL_ASSIGN_OR_RETURN(reducer_, Reducer::Create(layout_, *store_, mesh_, options_));
  ABSL_ASSIGN_OR_RETURN(summary_, StepSummary::Create(mesh_, layout_, *store_, options_));
  return absl::OkStatus();
}

absl::Status Runtime::SuggestIdle(const absl::Status& status) const {
  constexpr std::string_view kOrder =
      " follows the declared order of the units; for another order, open passes on "
      "Step::microbatch(round) in its place";
  const bool uneven =
      step_.has_value() && step_->options.global_microbatches % mesh_.data_size() != 0;
  if (!uneven || !absl::StrContains(status.message(), "ranks disagree") ||
      status.message().ends_with(kOrder)) {
    return status;
  }
  const std::string_view subject =
      step_->idled ? "; Step::Idle" : "; a rank with an idle round must call Step::Idle, which";
  return {status.code(), absl::StrCat(status.message(), subject, kOrder)};
}

absl::Status Runtime::AbortIfError(absl::Status status) {
  if (status.ok()) return status;
  status = SuggestIdle(status);
  for (comm::Communicator* group :
       {mesh_.world, mesh_.data, mesh_.shard, mesh_.replicate, mesh_.pipeline}) {
    if (group != nullptr) group->Abort(status);
  }
  return status;
}

absl::Status Runtime::CheckUnit(UnitId unit) const {
  if (unit.value() >= 0 && unit.value() < std::ssize(layout_.units)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no unit %v; the model has %d", unit, layout_.units.size()));
}

absl::Status Runtime::CheckAccess(const Stream& stream) const {
  if (&stream.device() != &device_) {
    return absl::InvalidArgumentError("the stream belongs to another device");
  }
  return writing_ ? absl::FailedPreconditionError("a ShardWriter is open; close it first")
                  : absl::OkStatus();
}

absl::Status Runtime::Unshard(UnitId unit) {
  ABSL_RETURN_IF_ERROR(CheckUnit(unit));
  ABSL_RETURN_IF_ERROR(CheckAccess(*options_.gather_stream));
  return pool_->Unshard(unit.value());
}

absl::Status Runtime::BeginWrite(Stream& stream) {
  ABSL_RETURN_IF_ERROR(CheckAccess(stream));
  if (step_.has_value() || !open_.empty()) {
    return absl::FailedPreconditionError(
        "weights cannot be written during a step or a pass; finish or close it first");
  }
  ABSL_RETURN_IF_ERROR(pool_->Drain(stream));
  ABSL_RETURN_IF_ERROR(store_->Guard(stream));
  writing_ = true;
  return absl::OkStatus();
}

absl::Status Runtime::EndWrite(Stream& stream) {
  writing_ = false;
  ABSL_RETURN_IF_ERROR(store_->MarkWritten(stream));
  return AbortIfError(pool_->RenewHeldUnits());
}

absl::Status Runtime::CancelWrite(Stream& stream) {
  writing_ = false;
  return store_->MarkUse(stream);
}

absl::Status Runtime::BeginStep(const StepOptions& options) {
  if (step_.has_value()) {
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
  ABSL_RETURN_IF_ERROR(AbortIfError(store_->Refresh(*options_.gather_stream)));
  const int64_t rounds = CeilDiv(options.global_microbatches, mesh_.data_size());
  const std::vector<bool> no_unit(layout_.units.size());
  step_ = StepState{.options = options,
                    .rounds = std::vector<Round>(rounds, {no_unit, no_unit}),
                    .last_closed = std::vector<MicrobatchId>(layout_.units.size()),
                    .findings = {.used = std::vector<bool>(layout_.param_count)}};
  if (mesh_.pipeline != nullptr) step_->options.divisor = step_->divisor();
  for (const SharedUnit& shared : options_.shared_units) {
    const UnitLayout& unit = layout_.units[shared.unit.value()];
    for (int i = 0; i < std::ssize(unit.params); ++i) {
      step_->findings.used[unit.first_param + i] = unit.spec.params[i].trainable;
    }
  }
  reducer_->Begin(static_cast<int>(rounds), step_->divisor());
  return absl::OkStatus();
}

absl::Status Runtime::ReduceGradients(UnitId unit) {
  ABSL_RETURN_IF_ERROR(CheckUnit(unit));
  return AbortIfError(reducer_->Flush(unit.value()));
}

absl::StatusOr<GlobalFindings> Runtime::EndStep(Stream& stream, View sums) {
  ABSL_RETURN_IF_ERROR(CheckAccess(stream));
  if (!sums.empty() && (sums.dtype != DType::kF32 || sums.count > StepSummary::kMaxSums)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a step sums at most %d FP32 values, not %d %s", StepSummary::kMaxSums,
                        sums.count, Name(sums.dtype)));
  }
  while (!open_.empty()) Close(*open_.front()).IgnoreError();  // The step keeps the first error.
  step_->error.Update(CheckBackwardsComplete());
  ABSL_RETURN_IF_ERROR(closed_passes_.Guard(stream));
  ABSL_RETURN_IF_ERROR(store_->Guard(stream));
  ABSL_RETURN_IF_ERROR(pool_->Drain(stream));
  TraceGatheredBytes(stream);
  ABSL_RETURN_IF_ERROR(reducer_->Finish(stream));
  step_->findings.failed = !step_->error.ok();
  Trace* trace = options_.trace;
  const Trace::SpanId span = trace ? trace->Begin(stream, {"step", "the end of a step"}) : 0;
  absl::StatusOr<GlobalFindings> global =
      summary_.Share(stream, mesh_, options_, *store_, step_->findings, sums);
  if (trace != nullptr) trace->End(stream, span);
  return global;
}

absl::StatusOr<StepResult> Runtime::FinishStep(Stream& stream, View sums) {
  absl::StatusOr<GlobalFindings> global = EndStep(stream, sums);
  last_step_.finite = false;  // The gradients that it describes are gone.
  if (!global.ok()) {
    step_->error.Update(global.status());
    absl::Status error = AbortIfError(step_->error);
    AbandonStep();
    return error;
  }
  const StepState step = *std::exchange(step_, std::nullopt);
  ABSL_RETURN_IF_ERROR(step.error);
  if (global->failed_ranks > 0) {
    return absl::AbortedError(absl::StrFormat("the step failed on %d other rank%s",
                                              global->failed_ranks,
                                              global->failed_ranks == 1 ? "" : "s"));
  }
  StepResult& result = global->result;
  // The gradients were divided by the nominal number, before any rank knew the real one.
  if (!step.options.divisor.has_value() && result.contributions > 0 &&
      result.contributions != step.options.global_microbatches) {
    const float share = static_cast<float>(result.contributions) / step.divisor();
    const View gradients = store_->all_gradients();
    ABSL_RETURN_IF_ERROR(store_->kernels().DivideAndCast(stream, gradients, share, gradients));
    ABSL_RETURN_IF_ERROR(store_->MarkUse(stream));
    result.grad_norm /= share;
  }
  result.number = last_step_.number + 1;
  result.finite_steps = last_step_.finite_steps + (result.finite ? 1 : 0);
  last_step_ = result;
  return std::move(result);
}

void Runtime::AbandonStep() {
  AbortIfError(absl::AbortedError(
                   absl::StrCat("its step was destroyed before Finish",
                                step_->error.ok() ? "" : ", after: ", step_->error.message())))
      .IgnoreError();
  while (!open_.empty()) Close(*open_.front()).IgnoreError();
  last_step_.finite = false;
  step_.reset();
}

}  // namespace shard8::fsdp
