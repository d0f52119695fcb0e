#ifndef SHARD8_DEVICE_WITHIN_H_
#define SHARD8_DEVICE_WITHIN_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace shard8 {

// Code tells one kind of error from another by a tag, and not by its words. A tag is an empty
// payload with a name such as "shard8/mismatch".
inline absl::Status Tagged(std::string_view tag, absl::Status error) {
  if (!tag.empty()) error.SetPayload(tag, {});
  return error;
}

inline std::string TagOf(const absl::Status& status) {
  std::string tag;
  status.ForEachPayload([&](std::string_view name, const auto& /*data*/) {
    if (name.starts_with("shard8/")) tag = name;
  });
  return tag;
}

// An error as text for another process, with its code and its tag, and back.
inline std::string EncodeError(const absl::Status& error) {
  return static_cast<char>(error.code()) + absl::StrCat(TagOf(error), "\n", error.message());
}

inline absl::Status DecodeError(std::string_view text) {
  const size_t end = text.find('\n', 1);
  return Tagged(text.substr(1, end - 1),
                {static_cast<absl::StatusCode>(text[0]), text.substr(end + 1)});
}

// Says where an error happened, as in "place: message". Success stays as it is.
inline absl::Status Within(std::string_view place, const absl::Status& status) {
  if (status.ok()) return status;
  return Tagged(TagOf(status), {status.code(), absl::StrCat(place, ": ", status.message())});
}

}  // namespace shard8

#endif  // SHARD8_DEVICE_WITHIN_H_
