#include "tools/train/pattern.h"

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
    // This extension of libstdc++ rules out back-references, and so exponential time.
    expression.assign(text, std::regex::ECMAScript | std::regex_constants::__polynomial);
  } catch (const std::regex_error& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("is not a valid regular expression: ", error.what()));
  }
  return [expression = std::move(expression)](const std::string& name) {
    return std::regex_search(name, expression);
  };
}

}  // namespace shard8::train
