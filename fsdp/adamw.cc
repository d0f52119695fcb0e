#include "fsdp/adamw.h"

#include <cmath>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "device/arena.h"
#include "fsdp/kernels.h"

namespace shard8::fsdp {
namespace {

absl::Status CheckNotNegative(std::string_view name, double value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s must be finite and not negative, but is %g", name, value));
}

absl::Status Check(const AdamWOptions& options, absl::Span<const ParamShard> params) {
  const auto is_fraction = [](double beta) { return beta >= 0 && beta < 1; };
  const bool has_epsilon = static_cast<float>(options.epsilon) > 0;
  if (!is_fraction(options.beta1) || !is_fraction(options.beta2) || !has_epsilon) {
    return absl::InvalidArgumentError("AdamW needs betas in [0, 1) and a positive epsilon");
  }
  ABSL_RETURN_IF_ERROR(CheckNotNegative("clip_norm", options.clip_norm));
  for (const AdamWOptions::Group& group : options.groups) {
    ABSL_RETURN_IF_ERROR(CheckNotNegative("weight_decay", group.weight_decay));
    ABSL_RETURN_IF_ERROR(CheckNotNegative("lr_factor", group.lr_factor));
  }
  for (const ParamShard& param : params) {
    if (!param.spec->trainable || param.spec->group < std::ssize(options.groups)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("parameter \"%s\" is in group %d, but AdamW was given %d groups",
                        param.spec->name, param.spec->group, options.groups.size()));
  }
  return absl::OkStatus();
}

// What the moments fall short by, for starting at zero.
struct Corrections {
  int64_t steps = 0;
  double mean = 0;
  double root_square = 0;
};

Corrections CorrectionsAfter(int64_t steps, const AdamWOptions& options) {
  const auto power = static_cast<double>(steps);
  return {steps, 1 - std::pow(options.beta1, power), std::sqrt(1 - std::pow(options.beta2, power))};
}

}  // namespace

AdamW::AdamW(ShardManager& shards, AdamWOptions options)
    : shards_(&shards), options_(std::move(options)) {}

std::pair<View, View> AdamW::NewMoments(int64_t gradient_count, BufferArena& arena) {
  return {arena.New(DType::kF32, gradient_count, Purpose::kOptimizerState),
          arena.New(DType::kF32, gradient_count, Purpose::kOptimizerState)};
}

absl::StatusOr<std::unique_ptr<AdamW>> AdamW::Create(ShardManager& shards,
                                                     const AdamWOptions& options) {
  ABSL_RETURN_IF_ERROR(Check(options, shards.params()));
  std::unique_ptr<AdamW> optimizer(new AdamW(shards, options));
  int64_t count = 0;
  for (const ParamShard& param : shards.params()) {
    optimizer->states_.push_back({.offset = count});
    count += RoundUp(param.gradients.count, kAlignment / SizeOf(DType::kF32));
  }
  ABSL_ASSIGN_OR_RETURN(const auto stream, shards.device().CreateStream());
  BufferArena arena(&shards.device());
  std::tie(optimizer->means_, optimizer->squares_) = NewMoments(shards.gradient_count(), arena);
  ABSL_ASSIGN_OR_RETURN(optimizer->buffers_, std::move(arena).TakeZeroed(*stream));
  ABSL_RETURN_IF_ERROR(stream->Synchronize());
  return optimizer;
}

absl::Status AdamW::Step(Stream& stream, double lr) {
  ABSL_RETURN_IF_ERROR(CheckNotNegative("the learning rate", lr));
  const StepResult& result = shards_->last_step();
  if (result.number == last_step_) {
    return absl::FailedPreconditionError("no step has finished since the last optimizer step");
  }
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(shards_->device()));
  ABSL_ASSIGN_OR_RETURN(ShardWriter writer, shards_->WriteTrainable(stream));
  last_step_ = result.number;
  // A skipped step moves the FP8 scales too. Closing the writer casts the weights with the new
  // ones, as a run that resumes here does.
  if (!result.finite) return writer.Close();
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const float clip = options_.clip_norm > 0 ? result.ClipFactor(narrow(options_.clip_norm)) : 1;
  Corrections corrections;  // Parameters mostly share their number of steps.
  for (size_t i = 0; i < states_.size(); ++i) {
    if (!result.used[i]) continue;
    const ParamShard& param = shards_->params()[i];
    const int64_t steps = ++states_[i].steps;
    if (param.weights.empty()) continue;
    if (corrections.steps != steps) corrections = CorrectionsAfter(steps, options_);
    const AdamWOptions::Group& group = options_.groups[param.spec->group];
    const double rate = lr * group.lr_factor;
    ABSL_RETURN_IF_ERROR(
        kernels->AdamW(stream, {.weights = param.weights,
                                .gradients = param.gradients.as<float>(),
                                .means = means_.as<float>() + states_[i].offset,
                                .squares = squares_.as<float>() + states_[i].offset,
                                .gradient_scale = clip,
                                .one_minus_beta1 = narrow(1 - options_.beta1),
                                .beta2 = narrow(options_.beta2),
                                .one_minus_beta2 = narrow(1 - options_.beta2),
                                .decay = narrow(1 - rate * group.weight_decay),
                                .step_size = narrow(rate / corrections.mean),
                                .square_correction = narrow(1 / corrections.root_square),
                                .epsilon = narrow(options_.epsilon)}));
  }
  return writer.Close();
}

std::vector<StateTensor> AdamW::State() {
  std::vector<StateTensor> tensors;
  for (int i = 0; i < std::ssize(states_); ++i) {
    const ParamShard& param = shards_->params()[i];
    if (!param.spec->trainable) continue;
    const auto slice_of = [&](View moments) {
      return moments.Slice(states_[i].offset, param.weights.count);
    };
    tensors.push_back({i, "adamw.exp_avg", slice_of(means_)});
    tensors.push_back({i, "adamw.exp_avg_sq", slice_of(squares_)});
    tensors.push_back(
        {i, "adamw.step", {&states_[i].steps, DType::kU64, 1}, StateTensor::Kind::kWholeOnHost});
  }
  return tensors;
}

}  // namespace shard8::fsdp
