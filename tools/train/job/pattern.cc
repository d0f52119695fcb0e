#include "tools/train/job/pattern.h"

#include <utility>

// Under AddressSanitizer, GCC warns falsely about this header's own code (GCC bug 105616).
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <regex>
#pragma GCC diagnostic pop

#include "absl/strings/str_cat.h"

namespace shard8::train {

absl::StatusOr<Pattern> CompilePattern(const std::string& text) {
  constexpr size_t kMaxBytes = 4096;
  if (text.size() > kMaxBytes) return absl::InvalidArgumentError("is longer than 4096 bytes");
  std::regex expression;
  try {
    // With the standard's flags alone, libstdc++ takes exponential time on such as `(.*)*x`, where
    // libc++ gives up. RE2 would not do, since it lacks look-ahead.
#ifdef __GLIBCXX__
    expression.assign(text, std::regex::ECMAScript | std::regex_constants::__polynomial);
#else
    expression.assign(text, std::regex::ECMAScript | std::regex::nosubs);
#endif
  } catch (const std::regex_error& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("is not a valid regular expression: ", error.what()));
  }
  return [expression = std::move(expression)](const std::string& name) {
    return std::regex_search(name, expression);
  };
}

}  // namespace shard8::train
