#ifndef SHARD8_COMM_THREADS_MEETING_H_
#define SHARD8_COMM_THREADS_MEETING_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/threads/task.h"

namespace shard8::comm::threads {

// All that the communicators related by splits share, so that they fail together.
struct Family {
  // Needs `mutex`. Keeps the first error.
  void Fail(const absl::Status& error) {
    status.Update(error);
    changed.notify_all();
  }

  absl::Duration timeout;
  std::mutex mutex;  // Guards `status`, and every group and meeting of the family.
  std::condition_variable changed;
  absl::Status status;
};

class Group;

// One operation. When every seat is taken, it is a list of independent tasks, one for each seat.
// Any rank that waits runs tasks, so no operation needs its other ranks to be waiting too.
struct Meeting {
  std::vector<int> ranks;  // Who is expected in each seat.
  std::vector<Seat> seats;
  std::vector<bool> claimed;
  int arrived = 0;
  int running = 0;
  int finished = 0;
  std::map<int, std::shared_ptr<Group>> children;  // Of a split, by color.
};

// A rank's place in a meeting.
struct Ticket {
  std::shared_ptr<Meeting> meeting;
  int seat = 0;
  std::chrono::steady_clock::time_point deadline;
};

// Thread-safe.
//
// Matches the operations of one communicator's ranks by their order.
class Group {
 public:
  // `world_ranks` gives each member's rank in the family's first communicator, for messages.
  Group(std::shared_ptr<Family> family, std::vector<int> world_ranks);

  int size() const { return static_cast<int>(world_ranks_.size()); }

  absl::StatusOr<Ticket> JoinCollective(int rank, Seat seat);
  // The sender takes seat 0 and the receiver seat 1.
  absl::StatusOr<Ticket> JoinTransfer(int rank, int sender, int receiver, Seat seat);

  // Returns when all tasks are queued, or when the meeting has failed and none of them is running.
  absl::Status Complete(const Ticket& ticket);
  bool HasQueuedTasks(const Ticket& ticket) const;

  // The group of `members` that a completed split forms for `color`; all of them get the same one.
  std::shared_ptr<Group> Child(Meeting& meeting, int color, const std::vector<int>& members);

  absl::Status status() const;
  void Leave(int rank);
  void Abort(int rank, const absl::Status& cause);

 private:
  using Channel = std::pair<int, int>;  // Sender and receiver, or `kEveryone`.

  absl::StatusOr<Ticket> Join(int rank, Channel channel, std::vector<int> ranks, int index,
                              Seat seat);
  absl::Status Absence(const Ticket& ticket) const;
  bool RunTask(const Ticket& ticket, std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Family> family_;
  const std::vector<int> world_ranks_;
  std::vector<bool> left_;
  std::vector<std::map<Channel, int64_t>> issued_;  // By rank.
  std::map<std::pair<Channel, int64_t>, std::shared_ptr<Meeting>> incomplete_;
};

}  // namespace shard8::comm::threads

#endif  // SHARD8_COMM_THREADS_MEETING_H_
