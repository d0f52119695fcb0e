#include "tools/train/output/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "io/input_file.h"
#include "io/output_file.h"
#include "models/hugging_face/adapter.h"
#include "nlohmann/json.hpp"
#include "tools/train/output/records.h"

namespace shard8::train {
namespace {

namespace fs = std::filesystem;
using io::FileError;

// Makes the folder `stem`, or if that is taken `stem`-2, and so on.
absl::StatusOr<fs::path> MakeNewFolder(const fs::path& stem) {
  for (int attempt = 1;; ++attempt) {
    fs::path path = attempt == 1 ? stem.string() : absl::StrCat(stem.string(), "-", attempt);
    std::error_code error;
    if (fs::create_directory(path, error)) return path;
    if (error && error != std::errc::file_exists) return FileError(error.value(), "create", path);
  }
}

// Where the lines of steps up to `last` end. A line that a crash tore is not one of them.
int64_t EndOfStep(std::istream& lines, int64_t last) {
  int64_t end = 0;
  int64_t position = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    position += std::ssize(line) + 1;
    const size_t key = line.find("\"step\":");
    if (key == std::string::npos) continue;
    if (std::strtoll(line.c_str() + line.find(':', key) + 1, nullptr, 10) > last) break;
    end = position;
  }
  return end;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Create(const std::string& path, bool resume) {
  std::unique_ptr<RunFolder> folder(new RunFolder());
  folder->path_ = path.empty() ? kRunsFolder : path;
  ABSL_RETURN_IF_ERROR(io::MakeFolder(folder->path_));
  if (path.empty()) {
    const std::string now = absl::FormatTime("%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
    ABSL_ASSIGN_OR_RETURN(folder->path_, MakeNewFolder(folder->path_ / now));
  }
  folder->descriptor_ = open(folder->path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder->descriptor_ < 0) return FileError(errno, "open the folder", folder->path_);
  // Some network file systems have no locks. A run goes ahead there.
  if (flock(folder->descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(
        absl::StrCat("another run is using ", folder->path_.string(), "; choose another --out"));
  }
  const fs::path checkpoints = folder->path_ / kCheckpointsFolder;
  if (std::error_code ignored; io::Exists(checkpoints) && !fs::is_directory(checkpoints, ignored)) {
    return absl::FailedPreconditionError(absl::StrCat(
        checkpoints.string(), " is no folder, or a link to none, so no checkpoint could be saved"));
  }
  ABSL_ASSIGN_OR_RETURN(const auto saved, fsdp::ListCheckpoints(checkpoints));
  if (resume || saved.empty()) return folder;
  return absl::FailedPreconditionError(
      absl::StrCat(folder->path_.string(), " holds checkpoints, up to step ", saved.back(),
                   "; pass --resume to continue that run, or choose another --out"));
}

RunFolder::~RunFolder() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status RunFolder::MakeEarlier() {
  if (!earlier_.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(earlier_, MakeNewFolder(path_ / "earlier"));
  return absl::OkStatus();
}

absl::Status RunFolder::SetAsideLinesAfter(std::string_view file, int64_t step) {
  const fs::path path = path_ / file;
  std::ifstream lines(path, std::ios::binary);
  const int64_t end = EndOfStep(lines, step);
  if (!lines.is_open() || lines.bad()) return FileError(errno, "read", path);
  lines.clear();
  if (lines.seekg(end).peek() == std::ifstream::traits_type::eof()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(MakeEarlier());
  rewound_ = true;
  std::ofstream rest(earlier_ / file, std::ios::binary);
  rest << lines.rdbuf();
  rest.close();
  if (!rest || lines.peek() != std::ifstream::traits_type::eof()) {
    return FileError(errno, "write", earlier_ / file);
  }
  return truncate(path.c_str(), end) == 0 ? absl::OkStatus() : FileError(errno, "shorten", path);
}

absl::Status RunFolder::SetAside(std::string_view file) {
  ABSL_RETURN_IF_ERROR(MakeEarlier());
  return io::Rename(path_ / file, earlier_ / file);
}

absl::Status RunFolder::SetAsideEarlierRun(int64_t steps) {
  for (const std::string_view file :
       {kRunFile, kMetricsFile, kFp8File, kTraceFile, kCollectivesFolder}) {
    if (!io::Exists(path_ / file)) continue;
    const bool goes_on = steps > 0 && (file == kMetricsFile || file == kFp8File);
    ABSL_RETURN_IF_ERROR(goes_on ? SetAsideLinesAfter(file, steps) : SetAside(file));
  }
  return absl::OkStatus();
}

// Something else of that name is the user's own.
absl::Status RunFolder::SetAsideExport(std::string_view folder) {
  const char* weights =
      folder == kAdapterFolder ? models::kAdapterWeightsFile : "model.safetensors";
  return io::Exists(path_ / folder / weights) ? SetAside(folder) : absl::OkStatus();
}

absl::Status RunFolder::AddValidationLoss(int64_t step, double loss) {
  const fs::path path = path_ / kMetricsFile;
  if (!io::Exists(path)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::string lines, io::ReadWholeFile(path, INT64_MAX));
  const size_t begin = lines.rfind('\n', lines.size() - 2) + 1;
  const std::string last = lines.substr(begin);
  auto line = nlohmann::ordered_json::parse(last, nullptr, /*allow_exceptions=*/false);
  if (!line.is_object() || line["step"] != step) return absl::OkStatus();
  if (line.contains("val_loss") && line["val_loss"] != loss) {
    ABSL_RETURN_IF_ERROR(MakeEarlier());
    ABSL_RETURN_IF_ERROR(Append((earlier_.filename() / kMetricsFile).string(), last));
  }
  line["val_loss"] = loss;
  return io::ReplaceFile(path, lines.substr(0, begin) + Dump(line));
}

absl::Status RunFolder::SyncSteps() const {
  for (const std::string_view file : {kMetricsFile, kFp8File}) {
    ABSL_RETURN_IF_ERROR(io::Exists(path_ / file) ? io::Sync(path_ / file) : absl::OkStatus());
  }
  return io::Sync(path_);
}

absl::Status RunFolder::Append(std::string_view file, std::string_view text) const {
  return io::AppendToFile(path_ / file, text);
}

}  // namespace shard8::train
