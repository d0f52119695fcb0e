// How ranks that are threads of one process keep out of the driver's way.
//
// The driver may hold a thread up until NCCL's kernels have ended: in a kernel's first launch, an
// allocation or `cublasLtCreate`. If one of those kernels waits for that thread's next NCCL call,
// neither ends. So the ranks of an operation meet on the host before they launch it, and again
// afterwards. Whatever they do outside, each kernel of theirs has all its peers queued.

#ifndef SHARD8_COMM_NCCL_LOCAL_GROUP_H_
#define SHARD8_COMM_NCCL_LOCAL_GROUP_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/types.h"

namespace shard8::comm::nccl {

// A thread that waits calls this every few milliseconds, and gives up when it returns an error.
using KeepWaiting = absl::FunctionRef<absl::Status()>;

// Thread-safe. It can be used again and again, but not after a thread has given up.
class HostBarrier {
 public:
  explicit HostBarrier(int size) : size_(size) {}

  absl::Status ArriveAndWait(KeepWaiting keep_waiting);

 private:
  const int size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t arrivals_ = 0;
};

// Thread-safe. What the ranks of one communicator share.
class LocalGroup {
 public:
  // Those messages of one rank's exchange that match some of one peer's. All ranks get their parts
  // in one order, so they cannot wait for each other in a circle.
  struct Part {
    std::vector<int> messages;  // Indices, ascending.
    std::shared_ptr<HostBarrier> barrier;
  };

  explicit LocalGroup(int size) : collectives_(size), ranks_(size) {}

  HostBarrier& collectives() { return collectives_; }

  // After `Offer`, a rank takes parts until it has had all its messages.
  void Offer(Rank rank, absl::Span<const Message> messages);
  absl::StatusOr<Part> TakePart(Rank rank, KeepWaiting keep_waiting);

  // Each of the `size` ranks of one color calls this once, for the split with this number.
  std::shared_ptr<LocalGroup> Child(int64_t split, int color, int size);

 private:
  struct Unmatched {
    int index;
    Message::Direction direction;
    Rank peer;
  };

  struct RankState {
    std::vector<Unmatched> unmatched;
    std::deque<Part> parts;
  };

  struct ChildState {
    std::shared_ptr<LocalGroup> group;
    int takers = 0;
  };

  HostBarrier collectives_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<RankState> ranks_;
  std::map<std::pair<int64_t, int>, ChildState> children_;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_LOCAL_GROUP_H_
