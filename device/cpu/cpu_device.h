#ifndef SHARD8_DEVICE_CPU_CPU_DEVICE_H_
#define SHARD8_DEVICE_CPU_CPU_DEVICE_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8::cpu {

inline constexpr int kMaxThreads = 1024;

struct DeviceOptions {
  // Threads that run kernels, the caller's included.
  int threads = 1;
  // If positive, an allocation that would take the device past this many bytes is an error. Linux
  // would grant it, and kill the process later.
  int64_t memory_limit = 0;
  // Optional: where device memory comes from.
  std::shared_ptr<Allocator> allocator;
};

// Thread-safe.
//
// A device whose memory is host memory, and whose streams finish each call before they return.
//
// Kernels use the fastest instructions that the processor has. The environment variable
// SHARD8_MAX_CPU_ISA holds the process to avx2, avx512, avx512_bf16 or amx; see docs/cpu.md.
absl::StatusOr<std::unique_ptr<Device>> CreateDevice(const DeviceOptions& options = {});

}  // namespace shard8::cpu

#endif  // SHARD8_DEVICE_CPU_CPU_DEVICE_H_
