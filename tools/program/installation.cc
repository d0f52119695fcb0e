#include "tools/program/installation.h"

#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace shard8::program {

std::filesystem::path OwnPath() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

std::string CommandFor(std::string_view tool) {
  const std::filesystem::path beside = OwnPath().replace_filename(tool);
  std::error_code ignored;
  return std::filesystem::is_regular_file(beside, ignored)
             ? ShellQuoted(beside.string())
             : absl::StrCat("tools/bazel run //tools/", tool, " --");
}

std::string ShellQuoted(std::string_view word) {
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", R"('\'')"}}), "'");
}

}  // namespace shard8::program
