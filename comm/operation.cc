#include "comm/operation.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace shard8::comm {

std::string Operation::Signature() const {
  std::string text = name;
  if (dtype.has_value() && !size_varies) absl::StrAppend(&text, " of ", count, " ", Name(*dtype));
  if (!label.empty()) absl::StrAppend(&text, " for \"", label, "\"");
  if (divisor != 1) absl::StrAppendFormat(&text, ", divided by %.9g", divisor);
  return text;
}

std::string Operation::Describe() const {
  std::string text = absl::StrCat(is_transfer ? "transfer " : "operation ", sequence,
                                  " of group \"", group, "\", ", Signature());
  if (microbatch.has_value()) absl::StrAppend(&text, ", microbatch ", *microbatch);
  return text;
}

}  // namespace shard8::comm
