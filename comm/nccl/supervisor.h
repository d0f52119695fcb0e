#ifndef SHARD8_COMM_NCCL_SUPERVISOR_H_
#define SHARD8_COMM_NCCL_SUPERVISOR_H_

#include <nccl.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/alarm.h"
#include "comm/nccl/device_order.h"
#include "comm/nccl/handle.h"
#include "comm/nccl/local_group.h"
#include "comm/transport.h"
#include "comm/wait_clock.h"
#include "device/device.h"

namespace shard8::comm::nccl {

// `Abort` and `status` are thread-safe; all else belongs to the rank's own thread.
//
// Looks after one rank's communicator and its splits, and puts their operations in the device's
// order. NCCL has no timeout, so one thread notes what completes and another keeps the deadlines.
// The second makes no CUDA call, since a stuck GPU can block those. On a failure it aborts the
// communicators, which frees the streams that wait for them.
class Supervisor {
 public:
  // Something that must end within the timeout, in all its waits on the host and on the GPU.
  struct Timed {
    std::string what;         // For messages.
    absl::Duration deadline;  // On the supervisor's clock.
  };

  struct Launch {
    Timed timed;
    std::vector<std::shared_ptr<Record>> records;
    HostBarrier* barrier = nullptr;  // Where its ranks meet, if they are in one process.
  };

  // `rank` is for messages. If the threads cannot start, `status` says so.
  Supervisor(Device& device, Rank rank, absl::Duration timeout, std::shared_ptr<Alarm> alarm);
  // Destroys the owned communicators. Doing so earlier would free GPU memory, which can deadlock
  // with a collective of another rank in this process.
  ~Supervisor();

  Device& device() const { return device_; }
  // An aborted rank's peers may complete with wrong data, so this is the alarm of them all.
  absl::Status status() const { return alarm_->status(); }
  Alarm& alarm() const { return *alarm_; }

  Timed StartTimeout(std::string what) const;
  // For a wait on the host. Returns the first failure, and causes one after the deadline.
  absl::Status CheckTimeout(const Timed& timed);

  Handle& Add(Handle handle);
  // Waits for the operations in flight, and lets go of the communicator if it is borrowed. After a
  // failure it is revoked first.
  void Release(Handle& handle);

  // Makes a call on `handle`, and polls until NCCL has finished with it on the host.
  absl::Status Call(Handle& handle, const Timed& timed, absl::FunctionRef<ncclResult_t()> call);

  // The same for a call that queues work on `stream`. Returns the event at that work's end.
  absl::StatusOr<std::shared_ptr<Event>> Enqueue(Handle& handle, Stream& stream, Launch launch,
                                                 absl::FunctionRef<ncclResult_t()> call);

  // Blocks the host until the operations in flight are complete, or cut short by a failure.
  void WaitForOperations();

  // Waits for `stream` on the host. Later operations reuse the events of those that are complete.
  absl::Status Await(Stream& stream);

  void Abort(const absl::Status& cause);

 private:
  struct InFlight {
    std::shared_ptr<Event> done;
    Timed timed;
    std::vector<std::shared_ptr<Record>> records;
  };

  absl::Status CallAndPoll(Handle& handle, const Timed& timed,
                           absl::FunctionRef<ncclResult_t()> call);

  // Returns the first failure.
  absl::Status Fail(const absl::Status& error);
  absl::Status Failure(std::string_view what, ncclResult_t result, ncclComm_t comm) const;
  absl::Status Late(std::string_view what) const;

  std::optional<InFlight> Oldest();
  // Sleeps a moment. Returns false when the threads should end.
  bool Pause();
  absl::Status NoteProgress();
  void KeepDeadlines();
  void EndAll();

  Device& device_;
  const int ordinal_;
  const Rank rank_;
  const absl::Duration timeout_;
  mutable WaitClock clock_;  // The thread that keeps the deadlines reads it often enough.
  const std::shared_ptr<Alarm> alarm_;
  const std::shared_ptr<DeviceOrder> order_;
  std::shared_ptr<Event> latest_;

  std::mutex progress_mutex_;  // Held by the one thread that takes operations off `in_flight_`.

  std::mutex nccl_mutex_;  // Held for every call on a communicator in `handles_`.
  std::list<Handle> handles_;

  std::mutex mutex_;  // Held for no NCCL or CUDA call.
  std::condition_variable wake_;
  std::deque<InFlight> in_flight_;
  bool stopping_ = false;

  std::jthread progress_;
  std::jthread deadlines_;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_SUPERVISOR_H_
