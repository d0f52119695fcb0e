#include "models/llama_checks.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "models/llama_layers.h"

namespace shard8::models {
namespace {

constexpr int64_t kMaxTokens = 1 << 24;

using Units = absl::Span<const fsdp::UnitSpec>;

bool AreOf(const LlamaConfig& config, Units units) {
  if (units.empty() || units.front().params.empty()) return false;
  const bool wide = ActivationTypeOf(units) == DType::kF32;
  const auto fits = [](const fsdp::ParamSpec& given, const fsdp::ParamSpec& own) {
    return given.shape == own.shape &&
           (given.dtype == own.dtype || (IsFp8(own.dtype) && given.dtype == DType::kBF16));
  };
  return std::ranges::equal(units, LlamaUnits(config, wide ? Precision::kFp32 : Precision::kFp8, 0),
                            [&](const fsdp::UnitSpec& given, const fsdp::UnitSpec& own) {
                              return std::ranges::equal(given.params, own.params, fits);
                            });
}

}  // namespace

absl::Status CheckModel(const LlamaConfig& config, Units units, const LlamaOptions& options) {
  if (options.max_length < 1 || options.max_sequences < 1 ||
      options.max_sequences > kMaxTokens / options.max_length) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a microbatch holds from 1 to %d tokens, not %d sequences of %d",
                        kMaxTokens, options.max_sequences, options.max_length));
  }
  ABSL_RETURN_IF_ERROR(CheckConfig(config));
  if (AreOf(config, units)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the units are not those that LlamaUnits gives for this config");
}

absl::Status CheckBatch(const Batch& batch, const LlamaOptions& options) {
  const int64_t count = batch.tokens.count;
  if (batch.tokens.dtype == DType::kU32 && count > 0 && batch.length > 0 &&
      batch.length <= options.max_length && count % batch.length == 0 &&
      count / batch.length <= options.max_sequences) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "a batch is up to %d sequences of up to %d u32 tokens, not %d %s in sequences of %d",
      options.max_sequences, options.max_length, count, Name(batch.tokens.dtype), batch.length));
}

absl::Status CheckLoss(const Batch& batch, View loss) {
  if (batch.targets.dtype == DType::kU32 && batch.targets.count == batch.tokens.count &&
      loss.dtype == DType::kF32 && loss.count == 1) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("a loss needs a U32 target for each token, and one float");
}

}  // namespace shard8::models
