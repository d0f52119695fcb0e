// How each of the tools starts and ends.

#ifndef SHARD8_TOOLS_PROGRAM_PROGRAM_H_
#define SHARD8_TOOLS_PROGRAM_PROGRAM_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shard8::program {

// For `--help`.
struct Usage {
  struct Group {
    std::string_view title;  // Without one, its flags are accepted but not shown.
    std::vector<std::string_view> flags;
  };

  std::string purpose;
  std::string example;        // A whole command.
  std::vector<Group> groups;  // The program's other flags follow these.
};

// Parses the flags, and returns the other arguments. Exits after `--help`, after `--version`, and
// after reporting an unknown flag or a value of the wrong type.
//
// It moves to the directory of the caller of `bazel run`, so that relative paths mean what they
// expect. From here on a closed pipe or a file size limit fails a write, and kills nothing.
absl::StatusOr<std::vector<std::string>> Start(int argc, char** argv, const Usage& usage);

// Prints the output, or the error after the program's name. Returns the exit code.
int Finish(std::string_view name, const absl::StatusOr<std::string>& output);

}  // namespace shard8::program

#endif  // SHARD8_TOOLS_PROGRAM_PROGRAM_H_
