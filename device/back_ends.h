#ifndef SHARD8_DEVICE_BACK_ENDS_H_
#define SHARD8_DEVICE_BACK_ENDS_H_

#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8 {

// Picks a layer's kernels for `device`. The layer declares both getters weak, and the build decides
// which are linked; the other is null.
template <typename Kernels>
absl::StatusOr<const Kernels*> ChooseKernels(const Device& device, const Kernels* (*cpu)(),
                                             const Kernels* (*cuda)()) {
  const auto get = device.kind() == DeviceKind::kCpu ? cpu : cuda;
  if (get != nullptr) return get();
  return absl::FailedPreconditionError("this build has no kernels for " + device.description());
}

}  // namespace shard8

#endif  // SHARD8_DEVICE_BACK_ENDS_H_
