#include "pipeline/notation.h"

#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace shard8::pipeline {

std::string Name(const Action& action) {
  const auto kind = static_cast<size_t>(action.kind);
  std::string name = absl::StrCat(action.stage, kind < kKindNames.size() ? kKindNames[kind] : "?");
  if (HasMicrobatch(action.kind)) absl::StrAppend(&name, action.microbatch);
  return name;
}

std::string RankAndRow(int rank) { return absl::StrCat("rank ", rank, " (row ", rank + 1, ")"); }

std::string Escaped(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    // The controls from U+0080 to U+009F.
    const bool wide = text.size() > 1 && text[0] == '\xC2' && static_cast<uint8_t>(text[1]) < 0xA0;
    const std::string_view letter = text.substr(0, wide ? 2 : 1);
    escaped += wide || absl::ascii_iscntrl(text[0]) ? absl::CHexEscape(letter) : letter;
    text.remove_prefix(letter.size());
  }
  return escaped;
}

}  // namespace shard8::pipeline
