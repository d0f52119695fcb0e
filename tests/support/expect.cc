#include "tests/support/expect.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace shard8::testing {

void Fail(std::string_view message, Where where) {
  throw std::runtime_error(absl::StrCat(where.file_name(), ":", where.line(), ": ", message));
}

void Must(const absl::Status& status, Where where) {
  if (!status.ok()) Fail(status.message(), where);
}

void Expect(bool condition, Where where) {
  if (!condition) Fail("the expectation is false", where);
}

void ExpectError(const absl::Status& status, std::initializer_list<std::string_view> parts,
                 Where where) {
  if (status.ok()) Fail("expected an error", where);
  for (const std::string_view part : parts) {
    if (absl::StrContains(status.message(), part)) continue;
    Fail(absl::StrCat("expected <", part, "> in <", status.message(), ">"), where);
  }
}

void ExpectClose(const Floats& actual, const Floats& expected, double tolerance, Where where) {
  if (actual.size() != expected.size()) {
    Fail(absl::StrCat(actual.size(), " elements instead of ", expected.size()), where);
  }
  double largest = 0;
  for (const float value : expected) {
    if (std::isfinite(value)) largest = std::max<double>(largest, std::abs(value));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i])) ||
        std::abs(static_cast<double>(actual[i]) - expected[i]) <= tolerance * largest) {
      continue;
    }
    Fail(absl::StrFormat("element %d of %d is %.9g instead of %.9g, with a tolerance of %g", i,
                         actual.size(), actual[i], expected[i], tolerance * largest),
         where);
  }
}

}  // namespace shard8::testing
