// The well-known schedules, for any number of ranks and microbatches. Thread-safe.

#ifndef SHARD8_PIPELINE_GENERATORS_H_
#define SHARD8_PIPELINE_GENERATORS_H_

#include <array>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeline/schedule.h"

namespace shard8::pipeline {

inline constexpr std::array<std::string_view, 6> kScheduleNames = {
    "gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "dualpipe_v"};

// A valid schedule of compute actions only.
// - "gpipe", "1f1b" and "zero_bubble" put stage `r` on rank `r`. "zero_bubble" is ZB-H1, with I and
//   W. Under it and "1f1b", a rank holds activations for at most `ranks` microbatches.
// - "interleaved" puts stages `r` and `r + ranks` on rank `r`.
// - "zero_bubble_v" and "dualpipe_v" put stages `r` and `2 * ranks - 1 - r` on rank `r`, and have I
//   and W. Summed over its two stages, a rank holds activations for at most `2 * ranks`
//   microbatches under the first, and one more under the second.
absl::StatusOr<Schedule> Generate(std::string_view name, int ranks, int microbatches);

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_GENERATORS_H_
