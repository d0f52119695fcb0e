#include "tools/train/options.h"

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
#include "tools/train/machine.h"

namespace shard8::train {
namespace {

constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);
constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr int64_t kMaxSize = 1 << 20;
constexpr double kMaxRate = 1e30;

template <typename T>
absl::Status InRange(std::string_view flag, T value, std::type_identity_t<T> min,
                     std::type_identity_t<T> max) {
  if (value >= min && value <= max) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--", flag, " must be from ", min, " to ", max, ", not ", value));
}

absl::Status OneOf(std::string_view flag, std::string_view value,
                   absl::Span<const std::string_view> choices) {
  if (std::ranges::find(choices, value) != choices.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--", flag, " must be ", absl::StrJoin(choices, " or "), ", not \"", value, "\""));
}

}  // namespace

absl::Status CheckOptions(const Options& options) {
  for (const absl::Status& status : {
           OneOf("device", options.device, {"cpu", "cuda"}),
           InRange("ranks", options.ranks, 1, kMaxRanks),
           InRange("replicas", options.replicas, 1, options.ranks),
           InRange("pipeline_ranks", options.pipeline_ranks, 1, options.ranks),
           InRange("threads", options.threads.value_or(1), 1, cpu::kMaxThreads),
           InRange("timeout", options.timeout, absl::Milliseconds(1), kMaxTimeout),
           InRange("steps", options.steps, 1, kMaxSteps),
           InRange("seq_len", options.seq_len, 1, kMaxSize),
           InRange("microbatch_size", options.microbatch_size, 1, kMaxSize),
           InRange("global_batch", options.global_batch, 1, kMaxSize),
           InRange("lr", options.lr, 0, kMaxRate),
           OneOf("lr_schedule", options.lr_schedule, {"constant", "cosine"}),
           InRange("warmup_steps", options.warmup_steps, 0, kMaxSteps),
           InRange("checkpoint_every", options.checkpoint_every, 0, kMaxSteps),
           InRange("weight_decay", options.weight_decay, 0, kMaxRate),
           InRange("clip_norm", options.clip_norm, 0, kMaxRate),
           OneOf("precision", options.precision, {"fp32", "bf16", "fp8"}),
           OneOf("fp8_recipe", options.fp8_recipe.value_or("delayed"), fp8::kScalingNames),
           InRange("fp8_history", options.fp8_history.value_or(1), 1, fp8::kMaxHistory),
           InRange("fp8_margin", options.fp8_margin.value_or(0), -fp8::kMaxMargin, fp8::kMaxMargin),
       }) {
    ABSL_RETURN_IF_ERROR(status);
  }
  if (options.global_batch % options.microbatch_size != 0) {
    return absl::InvalidArgumentError(absl::StrCat("--global_batch (", options.global_batch,
                                                   ") must be a multiple of --microbatch_size (",
                                                   options.microbatch_size, ")"));
  }
  if (options.resume && options.out.empty()) {
    return absl::InvalidArgumentError("--resume needs --out, the folder of the run to continue");
  }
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
  for (const auto& [given, what] : {std::pair(options.fp8_stats, "--fp8_stats"),
                                    {!options.fp8_config.empty(), "--fp8_config"},
                                    {options.custom_recipe != nullptr, "a custom recipe"}}) {
    if (!given || options.precision == "fp8") continue;
    return absl::InvalidArgumentError(absl::StrCat(what, " needs --precision=fp8"));
  }
  return fsdp::CheckOptions(ShardOptionsOf(options), options.replicas);
}

comm::Options CommOptionsOf(const Options& options) {
  return {.timeout = options.timeout, .check_collectives = options.check_collectives};
}

int DataRanksOf(const Options& options) { return options.ranks / options.pipeline_ranks; }

int64_t MicrobatchesOf(const Options& options) {
  return options.global_batch / options.microbatch_size;
}

int64_t RoundsOf(const Options& options) {
  return CeilDiv(MicrobatchesOf(options), DataRanksOf(options));
}

std::string DescribeIdleRanks(const Options& options) {
  const int64_t places = RoundsOf(options) * DataRanksOf(options);
  if (places == MicrobatchesOf(options)) return "";
  return absl::StrCat(places - MicrobatchesOf(options), " of the ", DataRanksOf(options),
                      options.pipeline_ranks > 1 ? " pipelines" : " ranks", " will idle ",
                      RoundsOf(options) == 1 ? "in every step" : "in each step's last round",
                      "; --global_batch=", places * options.microbatch_size, " uses them all");
}

int ThreadsOf(const Options& options) {
  // Threads change how sums are cut, so in reproducible mode their number cannot follow the ranks'.
  return options.threads.value_or(
      options.reproducible ? 1 : std::max(1, UsableCores() / options.ranks));
}

fsdp::Options ShardOptionsOf(const Options& options) {
  return {.reproducible = options.reproducible,
          .fp8 = {.statistics = options.fp8_stats, .seed = options.seed}};
}

models::LlamaOptions LlamaOptionsOf(const Options& options) {
  return {.max_sequences = options.microbatch_size,
          .max_length = options.seq_len,
          .recompute = options.recompute};
}

models::Precision PrecisionOf(const Options& options) {
  if (options.precision == "fp32") return models::Precision::kFp32;
  return options.precision == "bf16" ? models::Precision::kBf16 : models::Precision::kFp8;
}

double LearningRate(const Options& options, int64_t step) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (step < options.warmup_steps) return options.lr * ratio(step + 1, options.warmup_steps);
  if (options.lr_schedule == "constant") return options.lr;
  const double progress = ratio(step - options.warmup_steps, options.steps - options.warmup_steps);
  return options.lr * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace shard8::train
