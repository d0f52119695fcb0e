#include "tools/train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace shard8::train {
namespace {

namespace fs = std::filesystem;

absl::Status Failed(int error, std::string_view action, const fs::path& path) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

// Makes the folder `stem`, or if that is taken `stem`-2, and so on.
absl::StatusOr<fs::path> MakeNewFolder(const fs::path& stem) {
  for (int attempt = 1;; ++attempt) {
    fs::path path = attempt == 1 ? stem.string() : absl::StrCat(stem.string(), "-", attempt);
    std::error_code error;
    if (fs::create_directory(path, error)) return path;
    if (error && error != std::errc::file_exists) return Failed(error.value(), "create", path);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Create(const std::string& path) {
  std::unique_ptr<RunFolder> folder(new RunFolder());
  folder->path_ = path.empty() ? kRunsFolder : path;
  std::error_code error;
  fs::create_directories(folder->path_, error);
  if (error) return Failed(error.value(), "create the folder", folder->path_);
  if (path.empty()) {
    const std::string now = absl::FormatTime("%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
    ABSL_ASSIGN_OR_RETURN(folder->path_, MakeNewFolder(folder->path_ / now));
  }
  folder->descriptor_ = open(folder->path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder->descriptor_ < 0) return Failed(errno, "open the folder", folder->path_);
  // Some network file systems have no locks. A run goes ahead there.
  if (flock(folder->descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(
        absl::StrCat("another run is using ", folder->path_.string(), "; choose another --out"));
  }
  ABSL_RETURN_IF_ERROR(folder->SetAsideEarlierRun());
  return folder;
}

RunFolder::~RunFolder() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status RunFolder::SetAsideEarlierRun() {
  for (const std::string_view file :
       {kRunFile, kMetricsFile, kFp8File, kTraceFile, kCollectivesFolder}) {
    std::error_code error;
    if (!fs::exists(path_ / file, error)) continue;
    if (earlier_.empty()) {
      ABSL_ASSIGN_OR_RETURN(earlier_, MakeNewFolder(path_ / "earlier"));
    }
    fs::rename(path_ / file, earlier_ / file, error);
    if (error) return Failed(error.value(), "move", path_ / file);
  }
  return absl::OkStatus();
}

absl::Status RunFolder::Append(std::string_view file, std::string_view text) const {
  const fs::path path = path_ / file;
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor < 0) return Failed(errno, "write", path);
  int error = 0;
  while (!text.empty() && error == 0) {
    const ssize_t count = write(descriptor, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(count);
    } else if (errno != EINTR) {
      error = errno;
    }
  }
  if (close(descriptor) != 0 && error == 0) error = errno;
  return error == 0 ? absl::OkStatus() : Failed(error, "write", path);
}

}  // namespace shard8::train
