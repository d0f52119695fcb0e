#include "tools/train/loop/sample.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/split_mix.h"
#include "tools/program/installation.h"

namespace shard8::train {
namespace {

constexpr int64_t kPromptTokens = 16;
constexpr int64_t kContext = 48;
constexpr int64_t kByteValues = 256;
constexpr float kTemperature = 0.7F;
// Each token costs a forward pass over the context. This bounds tokens times parameters.
constexpr int64_t kBudget = 300'000'000;

uint32_t Draw(std::vector<float> logits, uint64_t random) {
  const float max = std::ranges::max(logits);
  for (float& logit : logits) logit = std::exp((logit - max) / kTemperature);
  double rest = std::accumulate(logits.begin(), logits.end(), 0.0) *
                (static_cast<double>(random >> 40) * 0x1p-24);
  uint32_t token = 0;
  while (token + 1 < logits.size() && rest >= logits[token]) rest -= logits[token++];
  return token;
}

}  // namespace

absl::StatusOr<std::string> Sample(const Job& job, RankTrainer& trainer) {
  std::vector<uint32_t> tokens(std::min(kPromptTokens, job.data.tokens()));
  ABSL_RETURN_IF_ERROR(job.data.ReadTokens(0, absl::MakeSpan(tokens)));
  const int64_t count = std::clamp<int64_t>(
      std::min(kBudget / job.model.config.parameter_count(), 2 * job.options.steps), 8, 240);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t context = std::min({kContext, job.options.seq_len, std::ssize(tokens)});
    ABSL_ASSIGN_OR_RETURN(std::vector<float> logits,
                          trainer.NextLogits(absl::MakeSpan(tokens).last(context)));
    if (job.data.is_text()) logits.resize(std::min(std::ssize(logits), kByteValues));
    tokens.push_back(Draw(std::move(logits), SplitMix(job.options.seed, i)));
  }
  if (job.data.is_text()) return std::string(tokens.begin(), tokens.end());
  return absl::StrCat(absl::StrJoin(tokens, " "), "\nThese are token ids, the last ", count,
                      " of them generated. For their text, run\n  ",
                      program::CommandFor("tokenize"),
                      " --model=", program::ShellQuoted(job.options.model), " --decode ID...");
}

}  // namespace shard8::train
