// The fields of a config.json, with errors that name them.

#ifndef SHARD8_MODELS_HUGGING_FACE_CONFIG_FIELDS_H_
#define SHARD8_MODELS_HUGGING_FACE_CONFIG_FIELDS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace shard8::models::config_fields {

inline constexpr int64_t kMaxConfigBytes = 1 << 20;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Takes UTF-8, with or without a byte-order mark. Of a repeated key the last counts, as in Python.
absl::StatusOr<nlohmann::json> ParseObject(std::string_view text);

// A null field counts as absent.
const nlohmann::json* Find(const nlohmann::json& object, const char* name);

// Short, and in ASCII.
std::string Show(const nlohmann::json& value);

absl::StatusOr<int64_t> ToInteger(const nlohmann::json& value, const char* name);

// These leave `to` alone if the field is absent.
absl::Status Read(const nlohmann::json& object, const char* name, int64_t& to);
absl::Status Read(const nlohmann::json& object, const char* name, double& to);
absl::Status Read(const nlohmann::json& object, const char* name, bool& to);

// Refuses a list that has an entry which is not in the array `allowed`.
absl::Status AllowEach(const nlohmann::json& root, const char* name, const nlohmann::json& allowed);

// `neutral_values` has an array for each key, of the values other than null that it may have.
absl::Status RefuseUnless(const nlohmann::json& root, const nlohmann::json& neutral_values);

// Names the first setting that asks for more than a plain Llama computes, other than those among
// the keys of the object `own_keys`.
absl::Status RefuseOtherFeatures(const nlohmann::json& root, const nlohmann::json& own_keys);

}  // namespace shard8::models::config_fields

#endif  // SHARD8_MODELS_HUGGING_FACE_CONFIG_FIELDS_H_
