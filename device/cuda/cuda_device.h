// The CUDA back end. The functions are thread-safe.

#ifndef SHARD8_DEVICE_CUDA_CUDA_DEVICE_H_
#define SHARD8_DEVICE_CUDA_CUDA_DEVICE_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8::cuda {

struct DeviceOptions {
  int ordinal = 0;
  // Optional: where device memory comes from, in place of cudaMalloc.
  std::shared_ptr<Allocator> allocator;
  // Times cuBLASLt's best few kernels for each shape of product, where the default is to take its
  // first. The host waits for the stream while it does so, and two runs may choose differently, and
  // so round differently. A shape is timed in its first product that does not add to its own
  // result.
  bool tune_products = false;
};

// The number of GPUs. Having none is an error that says why.
absl::StatusOr<int> CountDevices();

// What no process has taken of this GPU's memory. It becomes the calling thread's current device.
absl::StatusOr<int64_t> FreeMemoryBytes(int ordinal);

// A GPU of compute capability 8.9 or later. Using the device or its streams makes it the calling
// thread's current CUDA device. Released memory is pooled until the device and its buffers are
// gone.
absl::StatusOr<std::unique_ptr<Device>> CreateDevice(const DeviceOptions& options = {});

// Wraps a stream of yours on `device`. Destroying the wrapper waits for the stream and leaves it
// alive.
absl::StatusOr<std::unique_ptr<Stream>> BorrowStream(Device& device, cudaStream_t stream);

// For a stream of a CUDA device.
inline cudaStream_t NativeStream(const Stream& stream) {
  return static_cast<cudaStream_t>(stream.native_handle());
}

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_CUDA_DEVICE_H_
