#include "tools/train/options/options.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/cpu/cpu_device.h"
#include "fp8/recipe.h"
#include "models/lora.h"
#include "tools/train/options/machine.h"

namespace shard8::train {
namespace {

constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr int64_t kMaxSize = 1 << 20;
constexpr int64_t kMaxSequences = 1'000'000'000'000;
constexpr double kMaxRate = 1e30;

// The allowed values of a flag. Each of these says what a value must be, or nothing if it is.
auto Any() {
  return [](const auto& /*value*/) { return std::string(); };
}

auto Range(auto min, auto max) {
  return [=](auto value) {
    return value >= min && value <= max ? ""
                                        : absl::StrCat("from ", min, " to ", max, ", not ", value);
  };
}

auto Fraction() {
  return [](double value) {
    return value >= 0 && value < 1 ? "" : absl::StrCat("at least 0 and below 1, not ", value);
  };
}

auto OneOf(absl::Span<const std::string_view> choices) {
  return [=](std::string_view value) {
    return std::ranges::count(choices, value) > 0
               ? ""
               : absl::StrCat(absl::StrJoin(choices, " or "), ", not \"", value, "\"");
  };
}

absl::Status CheckFlag(std::string_view name, const auto& value, const auto& allowed) {
  if constexpr (requires { value.has_value(); }) {
    return value.has_value() ? CheckFlag(name, *value, allowed) : absl::OkStatus();
  } else {
    const std::string demand = allowed(value);
    return demand.empty()
               ? absl::OkStatus()
               : absl::InvalidArgumentError(absl::StrCat("--", name, " must be ", demand));
  }
}

// The flags that mean nothing without another, or that contradict one.
absl::Status CheckCompanions(const Options& options) {
  const auto given = [&](const char* flag) { return options.given.contains(flag); };
  const bool describes_lora = options.lora_alpha.has_value() || !options.lora_targets.empty();
  const std::initializer_list<std::pair<bool, const char*>> faults = {
      {options.resume && options.out.empty(),
       "--resume needs --out, the folder of the run to continue"},
      {given("export_dtype") && options.export_dtype != "fp32" && !options.export_model,
       "--export_dtype needs --export"},
      {given("fp8_stats_every") && options.fp8_stats_every > 1 && !options.fp8_stats,
       "--fp8_stats_every needs --fp8_stats"},
      {given("min_lr") && options.min_lr > 0 && options.lr_schedule == "constant",
       "--min_lr needs --lr_schedule=cosine, linear or wsd"},
      {given("decay_steps") && options.decay_steps.has_value() && options.lr_schedule != "wsd",
       "--decay_steps needs --lr_schedule=wsd"},
      {!options.adapter.empty() && (options.lora_rank > 0 || describes_lora),
       "--adapter has its own rank, alpha and layers, so leave out the --lora flags"},
      {describes_lora && options.lora_rank == 0,
       "--lora_alpha and --lora_targets need --lora_rank"},
      {options.checkpoint.has_value() &&
           (options.out.empty() || !(options.eval_only || options.export_model)),
       "--checkpoint needs --out, the run's folder, and --eval_only or --export"},
      {options.eval_only && (options.export_model || given("out")) && !InspectsCheckpoint(options),
       "with --eval_only, --out and --export are for a checkpoint; choose one with "
       "--checkpoint=STEP, or the newest with --resume"},
      {!Trains(options) && options.trace, "--trace needs a run that trains"}};
  for (const auto& [is_fault, message] : faults) {
    if (is_fault) return absl::InvalidArgumentError(message);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckOptions(const Options& options) {
  absl::Status status;
#define SHARD8_FLAG_IN_FIELD(field, type, name, value, allowed, ...) \
  status.Update(CheckFlag(#name, options.field, allowed));
#include "tools/train/options/flags.inc"
  ABSL_RETURN_IF_ERROR(status);
  if (options.global_batch % options.microbatch_size != 0) {
    return absl::InvalidArgumentError(absl::StrCat("--global_batch (", options.global_batch,
                                                   ") must be a multiple of --microbatch_size (",
                                                   options.microbatch_size, ")"));
  }
  ABSL_RETURN_IF_ERROR(CheckCompanions(options));
  if (options.ranks % (int64_t{options.pipeline_ranks} * options.replicas) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("--ranks (", options.ranks, ") must be a multiple of ",
                     options.pipeline_ranks > 1
                         ? absl::StrCat("--pipeline_ranks (", options.pipeline_ranks, ") times ")
                         : "",
                     "--replicas (", options.replicas, ")"));
  }
  if (options.reproducible && IsPipelined(options)) {
    return absl::InvalidArgumentError(
        "--reproducible refuses a pipeline, which regroups the sum of the gradients");
  }
  if (options.attention == "cudnn" && (options.device != "cuda" || options.precision == "fp32")) {
    return absl::InvalidArgumentError(
        "--attention=cudnn needs --device=cuda, and --precision=bf16 or fp8");
  }
  if (options.reproducible && options.tune_products) {
    return absl::InvalidArgumentError(
        "--reproducible refuses --tune_products, with which ranks may choose kernels that round "
        "differently");
  }
  for (const auto& [given, what] : {std::pair(options.fp8_stats, "--fp8_stats"),
                                    {!options.fp8_config.empty(), "--fp8_config"},
                                    {options.custom_recipe != nullptr, "a custom recipe"}}) {
    if (!given || options.precision == "fp8") continue;
    return absl::InvalidArgumentError(absl::StrCat(what, " needs --precision=fp8"));
  }
  return fsdp::CheckOptions(ShardOptionsOf(options), options.replicas);
}

int DataRanksOf(const RankOptions& options) { return options.ranks / options.pipeline_ranks; }

int64_t MicrobatchesOf(const BatchOptions& options) {
  return options.global_batch / options.microbatch_size;
}

int64_t RoundsOf(const Options& options) {
  return CeilDiv(MicrobatchesOf(options), DataRanksOf(options));
}

absl::StatusOr<int64_t> StepsForEpochs(const BatchOptions& options, int64_t sequences) {
  const double exact = options.epochs.value_or(1) * static_cast<double>(sequences) /
                       static_cast<double>(options.global_batch);
  // So that 0.1 epochs of 30 steps, which is a little over 3 in binary, are 3.
  const double steps = std::ceil(exact * (1 - 1e-12));
  if (steps <= kMaxSteps) return static_cast<int64_t>(steps);
  return absl::InvalidArgumentError(absl::StrCat("--epochs makes over ", kMaxSteps, " steps"));
}

std::string DescribeIdleRanks(const Options& options) {
  const int64_t places = RoundsOf(options) * DataRanksOf(options);
  if (places == MicrobatchesOf(options)) return "";
  return absl::StrCat(places - MicrobatchesOf(options), " of the ", DataRanksOf(options),
                      options.pipeline_ranks > 1 ? " pipelines" : " ranks", " will idle ",
                      RoundsOf(options) == 1 ? "in every step" : "in each step's last round",
                      "; --global_batch=", places * options.microbatch_size, " uses them all");
}

int ThreadsOf(const RankOptions& options) {
  // Threads change how sums are cut, so in reproducible mode their number cannot follow the ranks'.
  return options.threads.value_or(
      options.reproducible ? 1 : std::max(1, UsableCores() / options.ranks));
}

fsdp::Options ShardOptionsOf(const Options& options) {
  using enum fsdp::OptimizerState;
  return {
      .reduce = options.reduce == "once_per_step" ? fsdp::Reduce::kOncePerStep
                                                  : fsdp::Reduce::kEveryMicrobatch,
      .reduce_dtype = options.reduce_dtype == "bf16" ? DType::kBF16 : DType::kF32,
      .reproducible = options.reproducible,
      .fp8 = {.statistics = options.fp8_stats, .seed = options.seed},
      .accumulate_in_place = true,
      .master_dtype = options.master_dtype == "bf16" ? DType::kBF16 : DType::kF32,
      .optimizer_state = options.optimizer_state == "8bit"   ? k8Bit
                         : options.optimizer_state == "bf16" ? kBF16
                                                             : kF32,
      .offload = options.offload == "optimizer" ? fsdp::Offload::kOptimizer : fsdp::Offload::kNone,
      .rounding_seed = options.seed};
}

DType ExportTypeOf(const OutputOptions& options) {
  if (options.export_dtype == "fp8") return DType::kE4M3;
  return options.export_dtype == "bf16" ? DType::kBF16 : DType::kF32;
}

double LearningRate(const OptimizerOptions& options, int64_t step, int64_t steps) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (step < options.warmup_steps) return options.lr * ratio(step + 1, options.warmup_steps);
  int64_t start = options.warmup_steps;
  if (options.lr_schedule == "wsd") {
    start = std::max(start, steps - options.decay_steps.value_or(CeilDiv(steps, 5)));
  }
  if (options.lr_schedule == "constant" || step < start) return options.lr;
  const double progress = ratio(step - start, steps - start);
  const double left = options.lr_schedule == "cosine"
                          ? (1 + std::cos(std::numbers::pi * progress)) / 2
                          : 1 - progress;
  return options.min_lr + (options.lr - options.min_lr) * left;
}

}  // namespace shard8::train
