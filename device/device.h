#ifndef SHARD8_DEVICE_DEVICE_H_
#define SHARD8_DEVICE_DEVICE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device/memory.h"
#include "device/stream.h"

namespace shard8 {

enum class DeviceKind : uint8_t { kCpu, kCuda };

// Thread-safe.
//
// One rank's processor and memory. It must outlive everything that was created on it, except
// buffers and events. Only shard8's back ends derive from it, from `Stream` and from `Event`.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;

  // Which GPU of the process this is; 0 for a CPU.
  virtual int ordinal() const = 0;

  bool SharesMemoryWith(const Device& other) const {
    return kind() == other.kind() && ordinal() == other.ordinal();
  }

  // For people, as in "CPU (AVX2), 4 threads".
  virtual std::string description() const = 0;

  // Whether FP8 products take such scales without `MatmulArgs::emulate`.
  virtual bool HasScaleMode(ScaleMode mode) const = 0;
  // The same for FP8 or FP4.
  bool HasProduct(DType format, ScaleMode mode) const {
    return HasScaleMode(mode) && (!IsFp4(format) || HasScaleMode(ScaleMode::kVector16));
  }

  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;
  // A stream for communication. Its kernels go before those of other streams that wait for a place
  // on the GPU, so that a collective need not wait for a large product to end.
  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateHighPriorityStream() {
    return CreateStream();
  }
  virtual absl::StatusOr<std::unique_ptr<Event>> CreateEvent() = 0;

  // An event that also notes when it is reached, which costs a GPU more.
  virtual absl::StatusOr<std::unique_ptr<Event>> CreateTimedEvent() = 0;
  // For two such events that have been recorded. Blocks until both are reached.
  virtual absl::StatusOr<absl::Duration> TimeBetween(const Event& start, const Event& end) = 0;

  // Marks a stretch of host time for a profiler: an NVTX range on CUDA. Ranges may overlap.
  virtual uint64_t BeginRange(const char* name) = 0;
  virtual void EndRange(uint64_t range) = 0;

  // Uninitialised device memory. Releasing it is safe even while queued work uses it.
  absl::StatusOr<Buffer> Allocate(DType dtype, int64_t count, Purpose purpose) {
    return memory_.Allocate(dtype, count, purpose);
  }

  // Uninitialised host memory that streams can copy from and to without blocking.
  // A GPU's kernels can reach it too, at the speed of its link to the host.
  absl::StatusOr<Buffer> AllocateHost(DType dtype, int64_t count) {
    return AllocateHostFor(Purpose::kWorkspace, dtype, count);
  }
  // Not public. The same, counted under another purpose.
  absl::StatusOr<Buffer> AllocateHostFor(Purpose purpose, DType dtype, int64_t count) {
    return host_memory_.Allocate(dtype, count, purpose);
  }

  // The first covers `Allocate`, and the second `AllocateHost`.
  MemoryStats memory_stats() const { return memory_.stats(); }
  MemoryStats host_memory_stats() const { return host_memory_.stats(); }

 protected:
  Device(MemoryAccount memory, MemoryAccount host_memory)
      : memory_(std::move(memory)), host_memory_(std::move(host_memory)) {}

 private:
  MemoryAccount memory_;
  MemoryAccount host_memory_;
};

}  // namespace shard8

#endif  // SHARD8_DEVICE_DEVICE_H_
