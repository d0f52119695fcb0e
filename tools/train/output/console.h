#ifndef SHARD8_TOOLS_TRAIN_OUTPUT_CONSOLE_H_
#define SHARD8_TOOLS_TRAIN_OUTPUT_CONSOLE_H_

#include <cstdint>
#include <mutex>
#include <ostream>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "absl/time/time.h"
#include "device/device.h"
#include "tools/train/job/job.h"
#include "tools/train/output/records.h"

namespace shard8::train {

// Replaces invalid UTF-8 and control characters, which a terminal would act on.
std::string Printable(std::string_view text);

// Thread-safe.
//
// What a run tells the person who watches it.
class Console {
 public:
  // On a terminal, progress rewrites one line.
  Console(std::ostream& out, bool is_terminal) : out_(out), is_terminal_(is_terminal) {}

  void Say(std::string_view text);
  void DescribeRun(const Job& job, const Device& device, std::string_view placement);
  void ShowProgress(const StepMetrics& metrics, int64_t steps);
  // Names the FP8 tensors whose scales do not suit them, each once.
  void WarnOfMisfits(const StepMetrics& metrics, absl::Span<const fp8::Product> products);

  // Moves past a progress line that would be rewritten, so that other output can follow.
  void EndLine();

 private:
  std::ostream& out_;
  bool is_terminal_;
  std::recursive_mutex mutex_;
  std::set<std::pair<fp8::Fit, std::string>> warned_;
  bool line_is_open_ = false;
  int64_t first_step_ = 0;  // Of those that this process has seen.
  absl::Time first_step_end_;
  absl::Time last_shown_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OUTPUT_CONSOLE_H_
