#ifndef SHARD8_TOOLS_TRAIN_LOOP_SAMPLE_H_
#define SHARD8_TOOLS_TRAIN_LOOP_SAMPLE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tools/train/job/job.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::train {

// Collective. Returns the job's prompt, or else the opening of its data, and then what the model
// makes of that. Without a prompt, a larger model or a shorter run writes less, so that this takes
// a small part of the time.
absl::StatusOr<std::vector<uint32_t>> Sample(const Job& job, RankTrainer& trainer);

// As text if the tokens are bytes, or if the tokenizer has encoded a prompt and so is known to run
// here. Otherwise, the command that decodes them.
std::string SampleText(const Job& job, absl::Span<const uint32_t> tokens);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_SAMPLE_H_
