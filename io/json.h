// Reading JSON that may be damaged, without exceptions.

#ifndef SHARD8_IO_JSON_H_
#define SHARD8_IO_JSON_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace shard8::io {

inline constexpr int kMaxJsonDepth = 32;

// A JSON object in UTF-8, with or without a byte-order mark, that is nested at most `kMaxJsonDepth`
// deep. Anything else is a `kDataLoss` error that starts with `source`.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, std::string_view source);
// The same for a large object, of which a whole tree would take twenty times the text's memory.
// `take` is offered each member of the root, and of an object in the root, whose key is then
// `within`. Members come as they end, and those for which it returns true are not kept.
using TakeMember = absl::FunctionRef<bool(std::optional<std::string_view> within,
                                          const std::string& key, const nlohmann::json& value)>;
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, std::string_view source,
                                               TakeMember take);

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path, int64_t max_bytes);

// JSON's null if `object` is no object or lacks the key.
const nlohmann::json& Member(const nlohmann::json& object, std::string_view key);

// A whole number from 0 to 2^62, and an array of them.
std::optional<int64_t> ToCount(const nlohmann::json& value);
std::optional<std::vector<int64_t>> ToCounts(const nlohmann::json& value);

// On one line. It is an error if a string is not UTF-8.
absl::StatusOr<std::string> ToText(const nlohmann::json& value);

// Valid UTF-8 without a zero byte, and what to say of a file that is not.
bool IsUtf8Text(std::string_view bytes);
inline constexpr std::string_view kNotUtf8 = "is not UTF-8 text";

// Adds a member to the text of an object that is still open, for the same reason as `TakeMember`.
absl::Status AppendMember(std::string_view key, const nlohmann::json& value, std::string& text);

// A name from a file, in quotes, short and safe to print.
std::string Quoted(std::string_view name);

}  // namespace shard8::io

#endif  // SHARD8_IO_JSON_H_
