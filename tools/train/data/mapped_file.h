#ifndef SHARD8_TOOLS_TRAIN_DATA_MAPPED_FILE_H_
#define SHARD8_TOOLS_TRAIN_DATA_MAPPED_FILE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace shard8::train {

// Thread-safe. A file in memory. It keeps no file descriptor, and copies share the mapping.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::string& path, int64_t bytes);

  const std::string& path() const { return path_; }

  // Where to read these bytes, or an error if the file no longer has them.
  absl::StatusOr<const char*> At(int64_t offset, int64_t bytes) const;

 private:
  std::string path_;
  std::shared_ptr<char> data_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_DATA_MAPPED_FILE_H_
