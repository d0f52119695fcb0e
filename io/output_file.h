// Writing files so that they survive a crash. Errors name the file.

#ifndef SHARD8_IO_OUTPUT_FILE_H_
#define SHARD8_IO_OUTPUT_FILE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

namespace shard8::io {

// Ends the name of something that is being written.
inline constexpr std::string_view kPartialSuffix = ".partial";

// Not thread-safe.
//
// A new file. Unless `Finish` succeeds, destroying this removes it.
class OutputFile {
 public:
  // Never replaces a file.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Write(int64_t offset, std::string_view bytes);

  // Closes the file once its contents are on the disk. Its name is only after `Sync` of its folder.
  absl::Status Finish();

 private:
  friend absl::Status AppendToFile(const std::filesystem::path& path, std::string_view text);

  OutputFile(std::filesystem::path path, int descriptor);

  std::filesystem::path path_;
  int descriptor_;
  bool finished_ = false;
};

absl::Status WriteNewFile(const std::filesystem::path& path, std::string_view contents);

// Creates the file if need be. The text has reached the operating system when this returns.
absl::Status AppendToFile(const std::filesystem::path& path, std::string_view text);

// After a crash, `path` is as it was or holds all of `contents`.
absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view contents);

// These return once the change is on the disk.
absl::Status Sync(const std::filesystem::path& file_or_folder);
absl::Status MakeFolder(const std::filesystem::path& folder);
absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to);

// Renames `path` by appending `suffix`, and a number if that name is taken. Returns the new path.
absl::StatusOr<std::filesystem::path> MoveAside(const std::filesystem::path& path,
                                                std::string_view suffix);

// As in "cannot write PATH: No space left on device".
absl::Status FileError(int error, std::string_view action, const std::filesystem::path& path);

}  // namespace shard8::io

#endif  // SHARD8_IO_OUTPUT_FILE_H_
