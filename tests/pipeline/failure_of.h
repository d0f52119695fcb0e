#ifndef SHARD8_TESTS_PIPELINE_FAILURE_OF_H_
#define SHARD8_TESTS_PIPELINE_FAILURE_OF_H_

#include <stdexcept>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace shard8::testing {

// The error that `body` returns or throws. A slow rank may hear of another's failure while it is
// still setting up.
inline absl::Status FailureOf(absl::FunctionRef<absl::Status()> body) {
  try {
    return body();
  } catch (const std::runtime_error& error) {
    return absl::AbortedError(error.what());
  }
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_PIPELINE_FAILURE_OF_H_
