#include "tools/train/loop/sample.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "device/split_mix.h"
#include "tools/train/job/tokenizer.h"

namespace shard8::train {
namespace {

constexpr int64_t kShortContext = 48;
constexpr int64_t kAnswerTokens = 64;  // The least that a prompt gets, unless the model stops.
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

bool IsInBytes(const Job& job) { return job.sampled().is_text(); }

}  // namespace

absl::StatusOr<std::vector<uint32_t>> Sample(const Job& job, RankTrainer& trainer) {
  const bool is_prompted = !job.prompt.empty();
  ABSL_ASSIGN_OR_RETURN(std::vector<uint32_t> tokens,
                        is_prompted ? job.prompt : job.sampled().Opening());
  const models::LlamaConfig& config = job.model.config;
  const int64_t count =
      std::clamp<int64_t>(std::min(kBudget / config.parameter_count(), 2 * job.options.steps),
                          is_prompted ? kAnswerTokens : 8, 240);
  const bool is_answer = is_prompted || job.sampled().is_chat();
  const int64_t context = std::min(job.options.seq_len, is_answer ? INT64_MAX : kShortContext);
  for (int64_t i = 0; i < count; ++i) {
    ABSL_ASSIGN_OR_RETURN(
        std::vector<float> logits,
        trainer.NextLogits(absl::MakeSpan(tokens).last(std::min(context, std::ssize(tokens)))));
    if (IsInBytes(job)) logits.resize(std::min(std::ssize(logits), kByteValues));
    tokens.push_back(Draw(std::move(logits), SplitMix(job.options.seed, i)));
    if (is_answer && !IsInBytes(job) &&
        std::ranges::count(config.eos_token_ids, tokens.back()) > 0) {
      break;
    }
  }
  return tokens;
}

std::string SampleText(const Job& job, absl::Span<const uint32_t> tokens) {
  if (IsInBytes(job)) return {tokens.begin(), tokens.end()};
  const std::string& model = job.options.model;
  if (!HasTokenizer(model)) {
    return absl::StrJoin(tokens, " ") + "\nThese are token ids; --model has no tokenizer.";
  }
  if (job.prompt.empty()) return "To see it as text, run\n  " + DecodeCommand(model, tokens);
  // That the model chose a token which has no text is no failure of the run.
  const absl::StatusOr<std::string> text = Decode(model, tokens);
  return text.ok() ? *text : std::string(text.status().message());
}

}  // namespace shard8::train
