#include "fsdp/optimizer.h"

#include <cmath>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "fsdp/adamw.h"
#include "fsdp/agreement.h"
#include "fsdp/muon.h"
#include "fsdp/optim/updater.h"
#include "fsdp/runtime.h"

namespace shard8::fsdp {
namespace {

absl::Status CheckNotNegative(std::string_view name, double value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s must be finite and not negative, but is %g", name, value));
}

absl::Status CheckOptimizer(const MuonOptions& muon, absl::Span<const ParamShard> params) {
  const AdamWOptions& options = muon.adamw;
  const auto is_fraction = [](double beta) { return beta >= 0 && beta < 1; };
  const bool has_epsilon = static_cast<float>(options.epsilon) > 0;
  if (!is_fraction(options.beta1) || !is_fraction(options.beta2) || !has_epsilon) {
    return absl::InvalidArgumentError("AdamW needs betas in [0, 1) and a positive epsilon");
  }
  if (!is_fraction(muon.momentum)) {
    return absl::InvalidArgumentError("Muon needs a momentum in [0, 1)");
  }
  ABSL_RETURN_IF_ERROR(CheckNotNegative("clip_norm", options.clip_norm));
  for (const AdamWOptions::Group& group : options.groups) {
    ABSL_RETURN_IF_ERROR(CheckNotNegative("weight_decay", group.weight_decay));
    ABSL_RETURN_IF_ERROR(CheckNotNegative("lr_factor", group.lr_factor));
  }
  for (const int group : muon.matrix_groups) {
    if (group >= 0 && group < std::ssize(options.groups)) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "matrix_groups has %d, but adamw.groups has %d groups", group, options.groups.size()));
  }
  for (const ParamShard& param : params) {
    if (!param.spec->trainable || param.spec->group < std::ssize(options.groups)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("parameter \"%s\" is in group %d, but AdamW was given %d groups",
                        param.spec->name, param.spec->group, options.groups.size()));
  }
  return absl::OkStatus();
}

}  // namespace

Optimizer::Optimizer() = default;
Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

absl::Status Optimizer::Start(ShardManager& shards, const MuonOptions& options) {
  Runtime& runtime = *shards.runtime_;
  ABSL_RETURN_IF_ERROR(CheckOptimizer(options, shards.params()));
  ABSL_RETURN_IF_ERROR(CheckMatrices(runtime.layout(), options.matrix_groups));
  BufferArena arena(&shards.device());
  shards_ = &shards;
  updater_ = std::make_unique<Updater>(runtime, options, arena);
  return updater_->Start(std::move(arena));
}

absl::Status Optimizer::Step(Stream& stream, double lr) {
  ABSL_RETURN_IF_ERROR(CheckNotNegative("the learning rate", lr));
  const StepResult& result = shards_->last_step();
  if (result.number == last_step_) {
    return absl::FailedPreconditionError("no step has finished since the last optimizer step");
  }
  ABSL_ASSIGN_OR_RETURN(ShardWriter writer, shards_->WriteTrainable(stream));
  last_step_ = result.number;
  // A skipped step moves the FP8 scales too. Closing the writer casts the weights with the new
  // ones, as a run that resumes here does.
  if (!result.finite) return writer.Close();
  ABSL_RETURN_IF_ERROR(shards_->runtime_->AbortIfError(updater_->Step(stream, lr)));
  return writer.Close();
}

std::vector<StateTensor> Optimizer::State() { return updater_->State(); }

absl::StatusOr<std::unique_ptr<AdamW>> AdamW::Create(ShardManager& shards,
                                                     const AdamWOptions& options) {
  std::unique_ptr<AdamW> optimizer(new AdamW());
  ABSL_RETURN_IF_ERROR(optimizer->Start(shards, {.adamw = options}));
  return optimizer;
}

absl::StatusOr<std::unique_ptr<Muon>> Muon::Create(ShardManager& shards,
                                                   const MuonOptions& options) {
  std::unique_ptr<Muon> optimizer(new Muon());
  const absl::Status started =
      options.matrix_groups.empty()
          ? absl::InvalidArgumentError(
                "Muon needs matrix_groups, the groups of the matrices that it takes")
          : optimizer->Start(shards, options);
  comm::Communicator& ranks = *shards.mesh().stage;
  ABSL_RETURN_IF_ERROR(ShareRefusal(ranks, "the optimizer", started));
  ABSL_RETURN_IF_ERROR(
      ranks.CheckAgreement({{"Muon's matrix_groups", absl::StrJoin(options.matrix_groups, ", ")},
                            {"Muon's momentum", absl::StrCat(options.momentum)}}));
  return optimizer;
}

}  // namespace shard8::fsdp
