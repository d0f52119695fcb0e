#ifndef SHARD8_TOOLS_TRAIN_TRAINER_H_
#define SHARD8_TOOLS_TRAIN_TRAINER_H_

#include <ostream>

#include "absl/status/status.h"
#include "tools/train/options.h"

namespace shard8::train {

// Trains a Llama on ranks that are threads of this process, writes the run's files, and reports to
// `out`. On a terminal, progress rewrites one line.
absl::Status Train(const Options& options, std::ostream& out, bool is_terminal = false);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_TRAINER_H_
