#ifndef SHARD8_DEVICE_STREAM_H_
#define SHARD8_DEVICE_STREAM_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "device/matmul.h"
#include "device/memory.h"
#include "device/view.h"

namespace shard8 {

class Device;

// Not thread-safe while it is being recorded.
//
// A point in a stream. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;

  // The `cudaEvent_t` on CUDA.
  virtual void* native_handle() const = 0;
};

// Not thread-safe: one thread at a time may use a stream.
//
// An ordered queue of device work. A call that returns has queued its work, which may not have run
// yet, so memory must stay valid until the stream has passed it. Work on different streams is
// ordered only by events. Destroying a stream waits for it.
class Stream {
 public:
  virtual ~Stream() = default;

  Device& device() const { return device_; }

  // Copies between views of one size in bytes that do not overlap. Either may be memory from
  // `Device::AllocateHost`; if both are, the call may block.
  absl::Status Copy(View from, View to);
  absl::Status Zero(View view);
  absl::Status Matmul(const MatmulArgs& args);

  // Moves `event` to the current end of this stream.
  virtual absl::Status Record(Event& event) = 0;

  // Makes later work wait for `event` as it is now; recording it again changes nothing here.
  virtual absl::Status WaitFor(const Event& event) = 0;

  // Blocks the host until all queued work is done. If the stream waits for a collective, use
  // `Communicator::Await`, which has a deadline.
  virtual absl::Status Synchronize() = 0;

  // Copy from and to ordinary host memory. They synchronise, so they are for set-up and tests.
  absl::Status Upload(const void* from, View to);
  absl::Status Download(View from, void* to);

  // Device memory for a kernel's temporaries, valid for this stream's work until the next call of
  // this or of `Matmul`. It only grows, so a steady state allocates nothing.
  absl::StatusOr<View> Scratch(DType dtype, int64_t count);

  // The `cudaStream_t` on CUDA, for launching your own kernels.
  virtual void* native_handle() const = 0;

 protected:
  explicit Stream(Device& device) : device_(device) {}

 private:
  // Arguments have been checked, and sizes are positive.
  virtual absl::Status DoCopy(const void* from, void* to, int64_t bytes) = 0;
  virtual absl::Status DoZero(void* data, int64_t bytes) = 0;
  virtual absl::Status DoMatmul(const MatmulArgs& args) = 0;

  Device& device_;
  Buffer scratch_;
};

}  // namespace shard8

#endif  // SHARD8_DEVICE_STREAM_H_
