#ifndef SHARD8_TOOLS_TRAIN_LOOP_TRAINER_H_
#define SHARD8_TOOLS_TRAIN_LOOP_TRAINER_H_

#include <ostream>

#include "absl/status/status.h"
#include "tools/train/options/options.h"

namespace shard8::train {

// Trains a Llama, writes the run's files, and reports to `out`. On a terminal, progress rewrites
// one line. The ranks are threads of this process, unless a launcher started it as one of them;
// after an error the process should then end. A run that `Options::should_stop` or
// `Replay::last_step` ends early has saved a checkpoint, and returns `kCancelled`.
absl::Status Train(const Options& options, std::ostream& out, bool is_terminal = false);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_TRAINER_H_
