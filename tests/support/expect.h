// Checks that throw. Catch2's own are not safe on a rank's thread; these work on any.

#ifndef SHARD8_TESTS_SUPPORT_EXPECT_H_
#define SHARD8_TESTS_SUPPORT_EXPECT_H_

#include <initializer_list>
#include <source_location>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace shard8::testing {

#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// How many of a test's seeds or repetitions to run. Sanitizers are slow, and what they look for
// seldom depends on the seed.
constexpr int Trials(int count) { return kSanitized ? count / 10 : count; }

using Where = std::source_location;
using Floats = std::vector<float>;

[[noreturn]] void Fail(std::string_view message, Where where = Where::current());

void Must(const absl::Status& status, Where where = Where::current());

template <typename T>
T Must(absl::StatusOr<T> value, Where where = Where::current()) {
  Must(value.status(), where);
  return *std::move(value);
}

void Expect(bool condition, Where where = Where::current());

// An error whose message holds all of these.
void ExpectError(const absl::Status& status, std::initializer_list<std::string_view> parts,
                 Where where = Where::current());

// Each element is within `tolerance` times the largest expected magnitude. NaN matches only NaN.
void ExpectClose(const Floats& actual, const Floats& expected, double tolerance,
                 Where where = Where::current());

inline void ExpectEqual(const Floats& actual, const Floats& expected,
                        Where where = Where::current()) {
  ExpectClose(actual, expected, 0, where);
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_EXPECT_H_
