#include "fsdp/shard_manager.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {

ShardManager::ShardManager(std::unique_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

ShardManager::~ShardManager() = default;

absl::StatusOr<std::unique_ptr<ShardManager>> ShardManager::Create(const comm::Mesh& mesh,
                                                                   absl::Span<const UnitSpec> units,
                                                                   const Options& options) {
  ABSL_ASSIGN_OR_RETURN(auto runtime, Runtime::Create(mesh, units, options));
  return std::unique_ptr<ShardManager>(new ShardManager(std::move(runtime)));
}

Device& ShardManager::device() const { return runtime_->groups().device(); }

const comm::Mesh& ShardManager::mesh() const { return runtime_->mesh(); }

bool ShardManager::Holds(UnitId unit) const {
  return runtime_->layout().CheckUnit(unit).ok() && runtime_->layout().units[unit.value()].held;
}

absl::StatusOr<Step> ShardManager::BeginStep(const StepOptions& options) {
  ABSL_RETURN_IF_ERROR(runtime_->BeginStep(options));
  return Step(*runtime_, options.global_microbatches);
}

absl::StatusOr<Pass> ShardManager::Evaluate(UnitId unit, Stream& stream) {
  ABSL_RETURN_IF_ERROR(runtime_->CheckAccess(stream));
  ABSL_ASSIGN_OR_RETURN(auto state, runtime_->passes().OpenForward(unit, std::nullopt, stream));
  return Pass(std::move(state));
}

absl::Status ShardManager::Unshard(UnitId unit) { return runtime_->Unshard(unit); }

absl::Status ShardManager::Reshard(UnitId unit) {
  ABSL_RETURN_IF_ERROR(runtime_->layout().CheckUnit(unit));
  runtime_->pool().Reshard(unit.value());
  return absl::OkStatus();
}

bool ShardManager::IsUnsharded(UnitId unit) const {
  return runtime_->layout().CheckUnit(unit).ok() && runtime_->pool().IsUnsharded(unit.value());
}

absl::Span<const ParamShard> ShardManager::params() const { return runtime_->store().params(); }

int64_t ShardManager::gradient_count() const { return runtime_->layout().gradient_count; }

const StepResult& ShardManager::last_step() const { return runtime_->last_step(); }

absl::StatusOr<ShardReader> ShardManager::Read(Stream& stream) {
  ABSL_RETURN_IF_ERROR(runtime_->BeginAccess(stream));
  return ShardReader(*runtime_, stream, Written::kNone);
}

absl::StatusOr<ShardWriter> ShardManager::Write(Stream& stream) {
  ABSL_RETURN_IF_ERROR(runtime_->BeginAccess(stream));
  return ShardWriter(*runtime_, stream, Written::kAll);
}

absl::StatusOr<ShardWriter> ShardManager::WriteTrainable(Stream& stream) {
  ABSL_RETURN_IF_ERROR(runtime_->BeginAccess(stream));
  return ShardWriter(*runtime_, stream, Written::kTrainable);
}

absl::Status ShardManager::SetRecipePhase(int phase, Stream& stream) {
  return runtime_->SetRecipePhase(phase, stream);
}

absl::Status ShardManager::SetFrozen(absl::Span<const int> params) {
  return runtime_->SetFrozen(params);
}

fp8::Scaler* ShardManager::fp8_scaler() const { return runtime_->store().scaler(); }

}  // namespace shard8::fsdp
