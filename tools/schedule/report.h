// What a schedule costs in time and memory. Thread-safe.

#ifndef SHARD8_TOOLS_SCHEDULE_REPORT_H_
#define SHARD8_TOOLS_SCHEDULE_REPORT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeline/schedule.h"

namespace shard8::schedule {

// F, I and W take one unit of time, B takes two, and communication none.
struct Costs {
  struct Rank {
    int stages = 0;
    int busy = 0;
    int peak_live = 0;      // Once for each stage that is between a microbatch's F and its B or W.
    int peak_gathered = 0;  // Stages, in the lowered schedule.
  };

  int length = 0;
  double idle_share = 0;
  std::vector<Rank> ranks;
};

absl::StatusOr<Costs> Measure(const pipeline::CheckedSchedule& schedule);

struct ReportOptions {
  int units_per_stage = 1;
  int width = 100;  // The timeline wraps to it, but keeps at least one unit of time on a line.
};

// The timeline and the costs, as plain text.
absl::StatusOr<std::string> Report(const pipeline::CheckedSchedule& schedule,
                                   const ReportOptions& options);

}  // namespace shard8::schedule

#endif  // SHARD8_TOOLS_SCHEDULE_REPORT_H_
