#include "io/json.h"

#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "io/input_file.h"
#include "nlohmann/json.hpp"

namespace shard8::io {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxCount = uint64_t{1} << 62;
constexpr size_t kMaxShown = 200;

std::string Explain(const json::exception& error) {
  const std::string_view message = error.what();  // After a code in brackets.
  return std::string(message.substr(message.find(' ') + 1, kMaxShown));
}

absl::StatusOr<json> Parse(std::string_view text, std::string_view source,
                           const json::parser_callback_t& keep) {
  ABSL_RETURN_IF_ERROR(RefuseLfsPointer(source, text));
  // Copying and printing a value recurse, and each level costs the parser an allocation.
  struct TooDeep {};
  const auto watch = [&](int depth, json::parse_event_t event, json& value) {
    using Event = json::parse_event_t;
    if (depth >= kMaxJsonDepth && (event == Event::object_start || event == Event::array_start)) {
      throw TooDeep();
    }
    return keep && keep(depth, event, value);
  };
  try {
    json root = json::parse(text, watch);
    // With a callback, keeping a container's members takes the parser quadratic time.
    if (!keep) root = json::parse(text);
    if (root.is_object()) return root;
    return absl::DataLossError(absl::StrCat(source, " is not a JSON object"));
  } catch (const TooDeep&) {
    return absl::DataLossError(
        absl::StrCat(source, " is nested more than ", kMaxJsonDepth, " levels deep"));
  } catch (const json::exception& error) {
    if (!IsUtf8Text(text)) return absl::DataLossError(absl::StrCat(source, " ", kNotUtf8));
    return absl::DataLossError(absl::StrCat(source, " is not valid JSON: ", Explain(error)));
  }
}

}  // namespace

absl::StatusOr<json> ParseJsonObject(std::string_view text, std::string_view source) {
  return Parse(text, source, nullptr);
}

absl::StatusOr<json> ParseJsonObject(std::string_view text, std::string_view source,
                                     TakeMember take) {
  using Event = json::parse_event_t;
  std::array<std::optional<std::string>, 3> keys;  // By depth, of the members being read.
  return Parse(text, source, [&](int depth, Event event, const json& value) {
    if (depth >= std::ssize(keys)) return true;
    if (event == Event::key) keys[depth] = value.get<std::string>();
    const bool ends =
        event == Event::value || event == Event::object_end || event == Event::array_end;
    if (!ends || !keys[depth].has_value()) return true;
    const std::string key = *std::exchange(keys[depth], std::nullopt);
    return !take(keys[depth - 1], key, value);
  });
}

absl::StatusOr<json> ReadJsonObject(const std::filesystem::path& path, int64_t max_bytes) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, max_bytes));
  return ParseJsonObject(text, path.string());
}

const json& Member(const json& object, std::string_view key) {
  static const json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::optional<int64_t> ToCount(const json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMaxCount) return std::nullopt;
  return value.get<int64_t>();
}

std::optional<std::vector<int64_t>> ToCounts(const json& value) {
  if (!value.is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const json& element : value) {
    const std::optional<int64_t> count = ToCount(element);
    if (!count.has_value()) return std::nullopt;
    counts.push_back(*count);
  }
  return counts;
}

absl::StatusOr<std::string> ToText(const json& value) {
  try {
    return value.dump();
  } catch (const json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("names must be UTF-8: ", Explain(error)));
  }
}

bool IsUtf8Text(std::string_view bytes) {
  return !absl::StrContains(bytes, '\0') && ToText(bytes).ok();
}

absl::Status AppendMember(std::string_view key, const json& value, std::string& text) {
  ABSL_ASSIGN_OR_RETURN(const std::string name, ToText(key));
  ABSL_ASSIGN_OR_RETURN(const std::string contents, ToText(value));
  absl::StrAppend(&text, text.ends_with('{') ? "" : ",", name, ":", contents);
  return absl::OkStatus();
}

std::string Quoted(std::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name.substr(0, kMaxShown)),
                      name.size() > kMaxShown ? "...\"" : "\"");
}

}  // namespace shard8::io
