// A run's run.json. docs/training.md gives the format.

#ifndef SHARD8_TOOLS_TRAIN_OUTPUT_RUN_RECORD_H_
#define SHARD8_TOOLS_TRAIN_OUTPUT_RUN_RECORD_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/types.h"
#include "nlohmann/json_fwd.hpp"
#include "tools/train/job/job.h"

namespace shard8::train {

// For a job that goes on after `steps_done`. `earlier` is the record of those steps, or null.
std::string RunRecord(const Job& job, std::string_view folder, std::string_view device,
                      std::string_view attention, int64_t steps_done,
                      const nlohmann::json& earlier);

// The result has at least one of `phases`, each with its `first_step` and `options`.
absl::StatusOr<nlohmann::json> ParseRunRecord(std::string_view text, std::string_view source);
absl::StatusOr<nlohmann::json> ReadRunRecord(const std::filesystem::path& path);

inline constexpr std::string_view kBaseHashFact = "the hash of the frozen base";

// What every process of a run must have alike. Paths may differ, but not what is in the files.
std::vector<comm::Fact> FactsOf(const Job& job);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OUTPUT_RUN_RECORD_H_
