#ifndef SHARD8_TOOLS_TRAIN_OUTPUT_RUN_FOLDER_H_
#define SHARD8_TOOLS_TRAIN_OUTPUT_RUN_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shard8::train {

inline constexpr std::string_view kRunsFolder = "runs";
inline constexpr std::string_view kRunFile = "run.json";
inline constexpr std::string_view kMetricsFile = "metrics.jsonl";
inline constexpr std::string_view kFp8File = "fp8.jsonl";
inline constexpr std::string_view kTraceFile = "trace.json";
inline constexpr std::string_view kCollectivesFolder = "collectives";
inline constexpr std::string_view kCheckpointsFolder = "checkpoints";
inline constexpr std::string_view kModelFolder = "model";
inline constexpr std::string_view kAdapterFolder = "adapter";
inline constexpr std::string_view kExportsFolder = "exports";  // Of checkpoints, by their steps.

// The folder of a run's output, locked against other runs for as long as this lives.
class RunFolder {
 public:
  // With an empty `path`, makes a new folder under runs/. One that holds checkpoints is refused,
  // except to `resume`, and so is one that could not take any. This changes no file.
  static absl::StatusOr<std::unique_ptr<RunFolder>> Create(const std::string& path,
                                                           bool resume = false);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  const std::filesystem::path& path() const { return path_; }

  // Moves the files of an earlier run to a subfolder, but for the lines of its first `steps`.
  absl::Status SetAsideEarlierRun(int64_t steps);
  // The same for what it exported to `kModelFolder` or `kAdapterFolder`.
  absl::Status SetAsideExport(std::string_view folder);
  // Whether lines of later steps were moved.
  bool rewound() const { return rewound_; }
  // Where the earlier run's files went, or empty.
  const std::filesystem::path& earlier() const { return earlier_; }

  // The text has reached the operating system when this returns.
  absl::Status Append(std::string_view file, std::string_view text) const;
  // Puts a validation loss in the last line of the metrics, if that is this step's.
  absl::Status AddValidationLoss(int64_t step, double loss);
  // The steps' lines have reached the disk when this returns.
  absl::Status SyncSteps() const;

 private:
  RunFolder() = default;
  absl::Status MakeEarlier();
  absl::Status SetAside(std::string_view file);
  absl::Status SetAsideLinesAfter(std::string_view file, int64_t step);

  std::filesystem::path path_;
  std::filesystem::path earlier_;
  bool rewound_ = false;
  int descriptor_ = -1;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OUTPUT_RUN_FOLDER_H_
