#ifndef SHARD8_TESTS_SUPPORT_FILES_H_
#define SHARD8_TESTS_SUPPORT_FILES_H_

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>

#include "tests/support/expect.h"

namespace shard8::testing {

inline std::string ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) Fail("cannot open " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

// A new folder that is removed with this.
class TempFolder {
 public:
  TempFolder() {
    const char* root = std::getenv("TEST_TMPDIR");
    std::string name = (root == nullptr ? std::filesystem::temp_directory_path() : root) / "XXXXXX";
    Expect(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  // Returns the file's path.
  std::string Write(std::string_view name, std::string_view contents) const {
    std::ofstream(path_ / name, std::ios::binary) << contents;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_FILES_H_
