#ifndef SHARD8_DEVICE_CUDA_CHECK_H_
#define SHARD8_DEVICE_CUDA_CHECK_H_

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "device/stream.h"

namespace shard8::cuda {

inline absl::Status Check(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the caller's own next check would find our error.
  return absl::InternalError(absl::StrCat(action, ": ", cudaGetErrorString(result)));
}

// CUDA's current device belongs to the thread, so every entry point sets it.
inline absl::Status Activate(int ordinal) { return Check(cudaSetDevice(ordinal), "cudaSetDevice"); }

inline cudaEvent_t NativeEvent(const Event& event) {
  return static_cast<cudaEvent_t>(event.native_handle());
}

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_CHECK_H_
