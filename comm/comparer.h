#ifndef SHARD8_COMM_COMPARER_H_
#define SHARD8_COMM_COMPARER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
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
// Shares and compares text and sizes among the ranks of a transport, on a stream of its own.
class Comparer {
 public:
  // What each rank shows the others.
  struct Digest {
    uint64_t hash = 0;
    int64_t shown_rank = 0;
  };

  // Messages call this rank `shown_rank`. A split communicator uses the memory of its `parent`.
  Comparer(Transport& transport, Rank shown_rank, const Comparer* parent)
      : transport_(transport),
        shown_rank_(shown_rank),
        memory_(parent
                    ? parent->memory_
                    : std::make_shared<Memory>(Communicator::TextBufferBytes(transport.size()))) {}

  absl::StatusOr<std::string> Broadcast(std::string_view text, Rank root, std::string_view label);

  // Compares rank 0 with the first rank that differs from it. Their first fact with two values goes
  // before one that only one of them has.
  absl::StatusOr<std::optional<Difference>> Compare(absl::Span<const Fact> facts,
                                                    std::string_view label);

  // Gives all ranks the error for the first piece of an all-to-all-v on which two of them differ.
  absl::Status ComparePieces(const Collective& call, const Operation& operation);

 private:
  struct Memory {
    int64_t capacity = 0;
    Buffer on_host, on_device;
  };

  // Returns up to this much, for `Share`.
  absl::StatusOr<View> HostMemory(int64_t bytes);
  // Runs an all-gather in place or a broadcast on that memory, by way of the device.
  absl::Status Share(View host, Collective::Kind kind, Rank root, std::string_view label);
  // Returns every rank's digest, in that memory.
  absl::StatusOr<absl::Span<const Digest>> GatherDigests(uint64_t hash, std::string_view label);

  Transport& transport_;
  const Rank shown_rank_;
  std::shared_ptr<Memory> memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_COMPARER_H_
