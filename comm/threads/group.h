#ifndef SHARD8_COMM_THREADS_GROUP_H_
#define SHARD8_COMM_THREADS_GROUP_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/threads/meeting.h"
#include "comm/wait_clock.h"

namespace shard8::comm::threads {

// All that the communicators related by splits share, so that they fail together.
//
// Ranks meet through atomics, and take the mutex only to sleep or to fail. One side writes a
// meeting and then reads `sleepers` or `failed`, and the other does the reverse. Those accesses are
// sequentially consistent, so at least one side sees the other.
struct Family {
  // Needs `mutex`. Keeps the first error.
  void Fail(const absl::Status& error);
  // After a change to a meeting that a rank may be waiting for.
  void Wake();

  absl::Duration timeout;
  std::chrono::nanoseconds spin{};  // How long a rank polls a meeting before it sleeps.
  std::atomic<bool> failed = false;
  std::atomic<int> sleepers = 0;
  // Whether the last rank to wake found itself on its waker's core, as happens on a busy machine.
  // Polling would then only keep the awaited rank from running.
  std::atomic<bool> crowded = false;
  // Guards what follows, the groups' members that can change, and the `children` of a meeting
  // that has several holders.
  alignas(kCacheLine) std::mutex mutex;
  std::condition_variable changed;
  absl::Status status;
  int waker_core = -1;
};

// A rank's place in a meeting, until the ticket is destroyed. Its group must outlive it.
struct Ticket {
  struct GiveBack {
    void operator()(Meeting* meeting) const { channel->GiveBack(*meeting); }
    Channel* channel = nullptr;
  };

  const Channel& channel() const { return *meeting.get_deleter().channel; }

  std::unique_ptr<Meeting, GiveBack> meeting;
  int seat = 0;
};

// Thread-safe.
//
// Matches the operations of one communicator's ranks by their order.
class Group {
 public:
  // `world_ranks` gives each member's rank in the family's first communicator, for messages.
  Group(std::shared_ptr<Family> family, std::vector<int> world_ranks);

  int size() const { return static_cast<int>(world_ranks_.size()); }

  // Each rank has the seat of its number.
  Channel& collectives() { return collectives_; }
  // The sender has seat 0 and the receiver seat 1.
  Channel& Transfers(int sender, int receiver);

  // Takes a seat in the channel's upcoming meeting. The caller has found `status` to be OK, and has
  // then filled the seat.
  absl::StatusOr<Ticket> Join(Channel& channel, int seat);

  // Returns when all tasks are queued, or when the meeting has failed and none of them is running.
  absl::Status Complete(const Ticket& ticket);

  // The group of `members` that a completed split forms for `color`; all of them get the same one.
  std::shared_ptr<Group> Child(Meeting& meeting, int color, const std::vector<int>& members);

  absl::Status status() const;
  void Leave(int rank);
  void Abort(int rank, const absl::Status& cause);

 private:
  absl::Status Fail(const absl::Status& error);
  absl::Status Absence(const Ticket& ticket, bool late) const;
  void RunTasks(const Ticket& ticket);
  void Sleep(const Ticket& ticket, WaitClock& clock);

  const std::shared_ptr<Family> family_;
  const std::vector<int> world_ranks_;
  std::vector<bool> left_;
  std::map<std::pair<int, int>, Channel> transfers_;
  Channel collectives_;
};

}  // namespace shard8::comm::threads

#endif  // SHARD8_COMM_THREADS_GROUP_H_
