#ifndef SHARD8_COMM_COMPARER_H_
#define SHARD8_COMM_COMPARER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/transport.h"

namespace shard8::comm {

// A fact on which two ranks differ. A rank that lacks it has no value.
struct Difference {
  // `verb` is what ranks do with values, as in "has".
  absl::Status AsError(std::string_view verb) const;

  std::string name;
  Rank first_rank;
  std::optional<std::string> first_value;
  Rank other_rank;
  std::optional<std::string> other_value;
};

// Not thread-safe. Calls are collective, and block the host.
//
// Shares and compares text among the ranks of a transport, on a stream of its own.
class Comparer {
 public:
  // Messages call this rank `shown_rank`.
  Comparer(Transport& transport, Rank shown_rank)
      : transport_(transport), shown_rank_(shown_rank) {}

  absl::StatusOr<std::string> Broadcast(std::string_view text, Rank root, std::string_view label);

  // Compares rank 0 with the first rank that differs from it. Their first fact with two values goes
  // before one that only one of them has.
  absl::StatusOr<std::optional<Difference>> Compare(absl::Span<const Fact> facts,
                                                    std::string_view label);

 private:
  // Returns host memory of this size, for `Share`.
  absl::StatusOr<View> Reserve(int64_t bytes);
  // Runs an all-gather in place or a broadcast on that memory, by way of the device.
  absl::Status Share(View host, Collective::Kind kind, Rank root, std::string_view label);

  Transport& transport_;
  const Rank shown_rank_;
  Buffer on_host_, on_device_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_COMPARER_H_
