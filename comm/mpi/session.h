#ifndef SHARD8_COMM_MPI_SESSION_H_
#define SHARD8_COMM_MPI_SESSION_H_

#include <mpi.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/mpi/deputy.h"
#include "comm/transport.h"

namespace shard8::comm::mpi {

// The MPI requests of one operation, and all that they point to but the caller's buffers.
struct Flight {
  MPI_Request* NewRequest() { return &requests.emplace_back(MPI_REQUEST_NULL); }

  std::string what;
  std::shared_ptr<Record> record;  // Optional.
  std::vector<MPI_Request> requests;
  std::vector<int> arguments;  // Counts and displacements.
  std::shared_ptr<Buffer> workspace;
  MPI_Comm new_comm = MPI_COMM_NULL;
  int expected_tag = MPI_ANY_TAG;  // Of a receive.
  // Until `posted_all`, this is called whenever no request is open. It may post more requests, and
  // returns MPI's result.
  std::function<absl::StatusOr<int>(Flight&)> post_more;
  bool posted_all = true;
  bool done = false;
};

// `Abort` and `status` are thread-safe; all else belongs to the rank's own thread.
//
// What one rank's related communicators share: their operations in flight, and their first failure.
// A rank that fails sends the cause to all others, which look for it whenever they wait.
class Session {
 public:
  // Collective. With `initializer`, the thread that initialised MPI, it also finalises MPI.
  static absl::StatusOr<std::shared_ptr<Session>> Create(Device& device, MPI_Comm comm,
                                                         absl::Duration timeout,
                                                         std::unique_ptr<Deputy> initializer);
  ~Session();

  Device& device() const { return device_; }
  absl::Status status() const;
  void Abort(const absl::Status& cause);

  // Advances the operations in flight, and returns the first failure. Call it before using MPI.
  absl::Status Poll();
  // Takes a flight whose requests were posted with this MPI result.
  absl::Status Launch(std::shared_ptr<Flight> flight, int result);
  absl::Status Wait(const Flight& flight);

  // Collective. The session frees the new communicator, which reports errors by its results.
  absl::StatusOr<MPI_Comm> Duplicate(MPI_Comm comm);
  absl::StatusOr<MPI_Comm> Split(MPI_Comm comm, int color, int key);

  // It is reused once all pointers to it are gone.
  absl::StatusOr<std::shared_ptr<Buffer>> TakeWorkspace(int64_t bytes);

 private:
  // The start of an encoded error. MPI sends this much without waiting for the peer.
  using Alarm = std::array<char, 1024>;

  Session(Device& device, absl::Duration timeout) : device_(device), timeout_(timeout) {}

  MPI_Comm Adopt(MPI_Comm comm);
  absl::Status Advance(Flight& flight) const;
  absl::Status Failure(std::string_view what, int result) const;
  absl::Status Late(std::string_view what) const;
  // Both return the first failure.
  absl::Status Note(const absl::Status& error);
  absl::Status Fail(const absl::Status& error);

  Device& device_;
  const absl::Duration timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<Deputy> deputy_;  // Null if MPI allows no second thread.
  bool finalizes_ = false;
  std::vector<MPI_Comm> comms_;
  std::vector<std::shared_ptr<Flight>> flights_;
  std::vector<std::shared_ptr<Buffer>> workspaces_;

  MPI_Comm alarms_ = MPI_COMM_NULL;
  MPI_Request listener_ = MPI_REQUEST_NULL;
  Alarm incoming_ = {};
  Alarm outgoing_ = {};
  bool silent_ = true;                   // There is nobody to tell of a failure, or they know.
  std::atomic<std::thread::id> caller_;  // The last to call MPI.

  mutable std::mutex mutex_;
  absl::Status status_;
};

}  // namespace shard8::comm::mpi

#endif  // SHARD8_COMM_MPI_SESSION_H_
