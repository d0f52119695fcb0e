#include "tools/train/sample.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/status/status_macros.h"
#include "device/split_mix.h"

namespace shard8::train {
namespace {

constexpr size_t kPromptBytes = 16;
constexpr int64_t kContext = 48;
constexpr int64_t kByteValues = 256;
constexpr float kTemperature = 0.7F;
// Each token costs a forward pass over the context. This bounds tokens times parameters.
constexpr int64_t kBudget = 300'000'000;

uint32_t Draw(std::vector<float> logits, uint64_t random) {
  logits.resize(std::min<size_t>(logits.size(), kByteValues));
  const float max = std::ranges::max(logits);
  for (float& logit : logits) logit = std::exp((logit - max) / kTemperature);
  float rest = std::accumulate(logits.begin(), logits.end(), 0.0F) *
               (static_cast<float>(random >> 40) * 0x1p-24F);
  uint32_t token = 0;
  while (token + 1 < logits.size() && rest >= logits[token]) rest -= logits[token++];
  return token;
}

}  // namespace

absl::StatusOr<std::string> Sample(const Job& job, RankTrainer& trainer) {
  std::vector<uint32_t> tokens;
  for (const char byte : job.data.text().substr(0, kPromptBytes)) {
    tokens.push_back(static_cast<uint8_t>(byte));
  }
  const int64_t count = std::clamp<int64_t>(
      std::min(kBudget / job.config.parameter_count(), 2 * job.options.steps), 8, 240);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t context = std::min({kContext, job.options.seq_len, std::ssize(tokens)});
    ABSL_ASSIGN_OR_RETURN(std::vector<float> logits,
                          trainer.NextLogits(absl::MakeSpan(tokens).last(context)));
    tokens.push_back(Draw(std::move(logits), SplitMix(job.options.seed, i)));
  }
  return std::string(tokens.begin(), tokens.end());
}

}  // namespace shard8::train
