// Plain values that communicators take.

#ifndef SHARD8_COMM_TYPES_H_
#define SHARD8_COMM_TYPES_H_

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "device/id.h"
#include "device/view.h"

namespace shard8::comm {

// Not public. The payload of an error about ranks that differ in their calls or their facts.
inline constexpr std::string_view kMismatchTag = "shard8/mismatch";

// A member of one communicator, from 0.
using Rank = Id<struct RankTag>;

// A float `kMax` may drop NaN. To keep it, reduce the bits of magnitudes as `kU32`.
enum class ReduceOp : uint8_t { kSum, kMax };

// What an operation is for, such as a unit's name. It appears in errors and records. The text must
// be the same on all ranks, and is needed only during the call; the microbatch is this rank's own.
struct Label {
  Label() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): any string is a label.
  Label(const std::convertible_to<std::string_view> auto& text, std::optional<int> microbatch = {})
      : text(text), microbatch(microbatch) {}

  std::string_view text;
  std::optional<int> microbatch;
};

// Something that all ranks must agree on. Neither part may hold a null character.
struct Fact {
  std::string name;
  std::string value;
};

// One side of a transfer between two ranks.
struct Message {
  enum class Direction : uint8_t { kSend, kReceive };

  Direction direction = Direction::kSend;
  View view;
  Rank peer;
  Label label;
};

struct Options {
  // How long an operation may wait for other ranks, not counting time in which this process is
  // suspended. Must be positive and finite. The default is below the 8 minutes after which mpirun
  // gives up a host and reports success.
  absl::Duration timeout = absl::Minutes(5);
  // Compares each collective among the ranks before it runs, and names both sides of a difference.
  // The host then waits for the other ranks at every call, so nothing overlaps. All ranks must
  // agree on this.
  bool check_collectives = false;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_TYPES_H_
