// When each compute action would run if communication were free. Thread-safe.

#ifndef SHARD8_PIPELINE_TIMELINE_H_
#define SHARD8_PIPELINE_TIMELINE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "pipeline/schedule.h"

namespace shard8::pipeline {

struct TimedAction {
  Action action;
  int rank = 0;
  int start = 0;
  int end = 0;
};

// The compute actions by their end, then by rank, so each comes after all that it waits for. Each
// starts as early as it can; F, I and W take one unit of time, and B two. `schedule` must be valid
// and have this shape, except that it may lack Ws, and may deadlock, which is the only error.
absl::StatusOr<std::vector<TimedAction>> Simulate(const Schedule& schedule, const Shape& shape);

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_TIMELINE_H_
