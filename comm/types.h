#ifndef SHARD8_COMM_TYPES_H_
#define SHARD8_COMM_TYPES_H_

#include <cstdint>
#include <string_view>

#include "absl/time/time.h"
#include "device/id.h"
#include "device/view.h"

namespace shard8::comm {

// A member of one communicator, from 0.
using Rank = Id<struct RankTag>;

// A float `kMax` may drop NaN. To keep it, reduce the bits of magnitudes as `kU32`.
enum class ReduceOp : uint8_t { kSum, kMax };

// One side of a transfer between two ranks.
struct Message {
  enum class Direction : uint8_t { kSend, kReceive };

  Direction direction = Direction::kSend;
  View view;
  Rank peer;
  std::string_view label;
};

struct Options {
  // How long after it is issued an operation may wait for other ranks. Must be positive and finite.
  absl::Duration timeout = absl::Minutes(10);
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_TYPES_H_
