#include "tools/train/data/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"

namespace shard8::train {

absl::StatusOr<MappedFile> MappedFile::Open(const std::string& path, int64_t bytes) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot open " + path);
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  const int error = errno;
  close(descriptor);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(error, "cannot map " + path);
  MappedFile file;
  file.path_ = path;
  file.data_ = {static_cast<char*>(data), [bytes](char* mapped) { munmap(mapped, bytes); }};
  return file;
}

absl::StatusOr<const char*> MappedFile::At(int64_t offset, int64_t bytes) const {
  // MADV_POPULATE_READ, of Linux 5.14, which older C libraries do not name.
  constexpr int kPopulateRead = 22;
  // Touching a page that cannot be read raises SIGBUS; asking for it first gives an error instead.
  // A kernel without this advice answers EINVAL.
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);
  if (madvise(data_.get() + offset - lead, lead + bytes, kPopulateRead) != 0 && errno == EFAULT) {
    return absl::DataLossError(
        absl::StrCat("cannot read ", path_, ": it shrank during the run, or its storage failed"));
  }
  return data_.get() + offset;
}

}  // namespace shard8::train
