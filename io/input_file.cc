#include "io/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::io {

InputFile::InputFile(std::string name, int descriptor)
    : name_(std::move(name)), descriptor_(descriptor) {}

InputFile::~InputFile() { close(descriptor_); }

absl::StatusOr<std::unique_ptr<InputFile>> InputFile::Open(const std::filesystem::path& path) {
  const std::string failure = absl::StrCat("cannot open ", path.string());
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, failure);
  std::unique_ptr<InputFile> file(new InputFile(path.string(), descriptor));
  struct stat info = {};
  if (fstat(descriptor, &info) != 0) return absl::ErrnoToStatus(errno, failure);
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(
        failure, S_ISDIR(info.st_mode) ? ": it is a folder" : ": it is not a regular file"));
  }
  file->size_ = info.st_size;
  return file;
}

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) return absl::DataLossError(absl::StrCat(name_, " is cut short"));
    if (count > 0) {
      done += count;
    } else if (const int error = errno; error != EINTR) {
      return absl::ErrnoToStatus(error, absl::StrCat("cannot read ", name_));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path, int64_t max_bytes) {
  ABSL_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  if (file->size() > max_bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(file->name(), " has ", file->size(), " bytes; the limit is ", max_bytes));
  }
  std::string contents(file->size(), '\0');
  ABSL_RETURN_IF_ERROR(file->Read(0, file->size(), contents.data()));
  return contents;
}

bool Exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

absl::Status RefuseLfsPointer(std::string_view file, std::string_view start) {
  if (!start.starts_with("version https://git-lfs")) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(file, " is a Git LFS pointer, not the file itself; run `git lfs pull`"));
}

}  // namespace shard8::io
