// The well-known schedules, for any number of ranks and microbatches. Thread-safe.

#ifndef SHARD8_PIPELINE_GENERATORS_H_
#define SHARD8_PIPELINE_GENERATORS_H_

#include <array>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeline/schedule.h"

namespace shard8::pipeline {

inline constexpr std::array<std::string_view, 4> kScheduleNames = {"gpipe", "1f1b", "interleaved",
                                                                   "zero_bubble"};

// A valid schedule of compute actions only, with stage `s` on rank `s % ranks`. "interleaved" has
// two stages per rank and the others one. "zero_bubble" is ZB-H1, and the only one with I and W.
// Under it and "1f1b", a rank holds activations for at most `ranks` microbatches.
absl::StatusOr<Schedule> Generate(std::string_view name, int ranks, int microbatches);

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_GENERATORS_H_
