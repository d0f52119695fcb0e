#ifndef SHARD8_TOOLS_TRAIN_JOB_PATTERN_H_
#define SHARD8_TOOLS_TRAIN_JOB_PATTERN_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace shard8::train {

// Whether a name contains a match.
using Pattern = std::function<bool(const std::string&)>;

// Compiles an ECMAScript regular expression of up to 4 KiB, without back-references. An error is a
// sentence that lacks its subject.
absl::StatusOr<Pattern> CompilePattern(const std::string& text);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_PATTERN_H_
