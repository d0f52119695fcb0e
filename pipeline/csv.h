// Schedules in PyTorch's CSV format, which docs/schedules.md specifies. Thread-safe.

#ifndef SHARD8_PIPELINE_CSV_H_
#define SHARD8_PIPELINE_CSV_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeline/schedule.h"

namespace shard8::pipeline {

inline constexpr int64_t kMaxCsvBytes = int64_t{32} << 20;

// One row per rank. Empty cells are dropped, and an OVERLAP_F_B becomes its two parts in turn. An
// error names the row and column, both from 1. The result is not validated.
absl::StatusOr<Schedule> ParseCsv(std::string_view text);

// The same for a regular file, which errors name.
absl::StatusOr<Schedule> ReadCsv(const std::filesystem::path& path);

// A cell per action and a line per rank. `ParseCsv` gives a valid schedule back unchanged.
std::string ToCsv(const Schedule& schedule);

// A valid schedule: generated if `name_or_path` is in `kScheduleNames`, or else read from that
// file. A file brings its own numbers of ranks and microbatches, and the two given are ignored.
absl::StatusOr<Schedule> LoadSchedule(std::string_view name_or_path, int ranks, int microbatches);
absl::StatusOr<CheckedSchedule> LoadCheckedSchedule(std::string_view name_or_path, int ranks,
                                                    int microbatches);

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_CSV_H_
