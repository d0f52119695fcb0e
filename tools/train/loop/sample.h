#ifndef SHARD8_TOOLS_TRAIN_LOOP_SAMPLE_H_
#define SHARD8_TOOLS_TRAIN_LOOP_SAMPLE_H_

#include <string>

#include "absl/status/statusor.h"
#include "tools/train/job/job.h"
#include "tools/train/step/rank_trainer.h"

namespace shard8::train {

// Collective. Continues the first tokens of the data: as text if they are bytes, and otherwise as
// ids. A larger model or a shorter run writes less, so that this takes a small part of the time.
absl::StatusOr<std::string> Sample(const Job& job, RankTrainer& trainer);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_SAMPLE_H_
