#include "io/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/input_file.h"

namespace shard8::io {
namespace {

namespace fs = std::filesystem;

fs::path ParentOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace

absl::Status FileError(int error, std::string_view action, const fs::path& path) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

OutputFile::OutputFile(fs::path path, int descriptor)
    : path_(std::move(path)), descriptor_(descriptor) {}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!finished_) unlink(path_.c_str());
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return FileError(errno, "create", path);
  return std::unique_ptr<OutputFile>(new OutputFile(path, descriptor));
}

absl::Status OutputFile::Write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count >= 0) {
      bytes.remove_prefix(count);
      offset += count;
    } else if (errno != EINTR) {
      return FileError(errno, "write", path_);
    }
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Finish() {
  // A network file system may report a full disk only here.
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) {
    return FileError(errno, "write", path_);
  }
  finished_ = true;
  return absl::OkStatus();
}

absl::Status WriteNewFile(const fs::path& path, std::string_view contents) {
  ABSL_ASSIGN_OR_RETURN(const auto file, OutputFile::Create(path));
  ABSL_RETURN_IF_ERROR(file->Write(0, contents));
  return file->Finish();
}

absl::Status ReplaceFile(const fs::path& path, std::string_view contents) {
  const fs::path partial = absl::StrCat(path.string(), kPartialSuffix);
  unlink(partial.c_str());
  ABSL_RETURN_IF_ERROR(WriteNewFile(partial, contents));
  return Rename(partial, path);
}

absl::Status AppendToFile(const fs::path& path, std::string_view text) {
  OutputFile file(path, open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  file.finished_ = true;
  if (file.descriptor_ < 0) return FileError(errno, "write", path);
  ABSL_RETURN_IF_ERROR(file.Write(0, text));  // Under O_APPEND, Linux ignores the offset.
  return close(std::exchange(file.descriptor_, -1)) == 0 ? absl::OkStatus()
                                                         : FileError(errno, "write", path);
}

absl::Status Sync(const fs::path& file_or_folder) {
  const int descriptor = open(file_or_folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0 && errno == EACCES) return absl::OkStatus();  // It may only be written to.
  if (descriptor < 0) return FileError(errno, "open", file_or_folder);
  const int error = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // EINVAL comes from file systems that have nothing to do for a folder.
  return error == 0 || error == EINVAL ? absl::OkStatus()
                                       : FileError(error, "write", file_or_folder);
}

absl::Status MakeFolder(const fs::path& folder) {
  std::error_code error;
  const bool is_new = fs::create_directories(folder, error);
  if (error) return FileError(error.value(), "create the folder", folder);
  return is_new ? Sync(folder / "..") : absl::OkStatus();
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return FileError(errno, "rename", from);
  return Sync(ParentOf(to));
}

absl::StatusOr<fs::path> MoveAside(const fs::path& path, std::string_view suffix) {
  fs::path to = absl::StrCat(path.string(), suffix);
  for (int attempt = 2; Exists(to); ++attempt) {
    to = absl::StrCat(path.string(), suffix, "-", attempt);
  }
  ABSL_RETURN_IF_ERROR(Rename(path, to));
  return to;
}

}  // namespace shard8::io
