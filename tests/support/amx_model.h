#ifndef SHARD8_TESTS_SUPPORT_AMX_MODEL_H_
#define SHARD8_TESTS_SUPPORT_AMX_MODEL_H_

#include "absl/status/status.h"
#include "device/cpu/amx.h"

namespace shard8::testing {

// A `PairMultiplier` for any processor. It sums as Intel's manual defines TDPBF16PS, and so takes
// and gives zero for every subnormal number. It refuses sizes that are not whole tiles.
absl::Status MultiplyLikeAmx(const cpu::PairProduct& product);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_AMX_MODEL_H_
