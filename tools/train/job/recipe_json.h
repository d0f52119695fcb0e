// A recipe's options as JSON, in both directions.

#ifndef SHARD8_TOOLS_TRAIN_JOB_RECIPE_JSON_H_
#define SHARD8_TOOLS_TRAIN_JOB_RECIPE_JSON_H_

#include <set>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fp8/recipe.h"
#include "nlohmann/json.hpp"

namespace shard8::train {

using Json = nlohmann::ordered_json;

// Changes the options that the object names. One for a role wins over the same for all. Keys that
// are neither options nor among `others` are errors.
absl::Status ReadRecipe(const Json& object, absl::Span<const std::string_view> others,
                        fp8::Recipe& recipe);

// Every option that has an effect, with its default resolved. Layers take these options with any of
// `scalings`. If that is not always the recipe's own, a default that depends on it is null.
Json WriteRecipe(const fp8::Recipe& recipe, std::set<fp8::Scaling> scalings);

absl::StatusOr<int> ReadWholeNumber(std::string_view key, const Json& value, int min, int max);

// The index of the string among `choices`.
absl::StatusOr<int> ReadChoice(std::string_view key, const Json& value,
                               absl::Span<const std::string_view> choices);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_RECIPE_JSON_H_
