#ifndef SHARD8_IO_INPUT_FILE_H_
#define SHARD8_IO_INPUT_FILE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shard8::io {

// Thread-safe.
//
// A regular file, open for reading. Errors name it.
class InputFile {
 public:
  static absl::StatusOr<std::unique_ptr<InputFile>> Open(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }

  // Reads exactly `bytes` bytes.
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const;

 private:
  InputFile(std::string name, int descriptor);

  std::string name_;
  int descriptor_;
  int64_t size_ = 0;
};

// Refuses a file of more than `max_bytes` before reading it.
absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path, int64_t max_bytes);

// A dangling link counts, since opening it would follow it or fail.
bool Exists(const std::filesystem::path& path);

// An error if a file that begins with `start` is the stand-in that a clone without Git LFS leaves.
absl::Status RefuseLfsPointer(std::string_view file, std::string_view start);

}  // namespace shard8::io

#endif  // SHARD8_IO_INPUT_FILE_H_
