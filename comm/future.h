#ifndef SHARD8_COMM_FUTURE_H_
#define SHARD8_COMM_FUTURE_H_

#include <memory>

#include "absl/status/status.h"
#include "device/stream.h"
#include "device/view.h"

namespace shard8::comm {

class Work;

// Not thread-safe.
//
// An operation in flight. Its buffers belong to it until `Wait`. Destroying or overwriting a future
// waits on the stream that the operation was issued on, which must therefore outlive it.
class [[nodiscard]] Future {
 public:
  // A future that is already complete.
  explicit Future(View result = {});
  Future(Future&& other) noexcept;
  Future& operator=(Future&& other) noexcept;
  ~Future();

  // Orders later work on `stream` after the operation. It may block the host until the other ranks
  // have issued theirs, but never past the deadline. Call it once for each stream that needs the
  // result. On a GPU a failure can come later, from `Communicator::Await`.
  absl::Status Wait(Stream& stream);

  // Where this rank's output lands. The future of a functional all-reduce owns that memory: when
  // the future is destroyed, all work that reads it must be ordered on the issuing stream.
  View result() const { return result_; }

 private:
  friend class Communicator;

  Future(std::unique_ptr<Work> work, Stream& stream, View result);
  void Finish();

  std::unique_ptr<Work> work_;
  Stream* stream_ = nullptr;
  View result_;
  std::shared_ptr<void> result_owner_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_FUTURE_H_
