#ifndef SHARD8_DEVICE_CUDA_ATTACHMENT_H_
#define SHARD8_DEVICE_CUDA_ATTACHMENT_H_

#include <memory>

#include "device/device.h"

namespace shard8::cuda {

// Thread-safe. A CUDA device remembers one object, through which its NCCL communicators find each
// other. Returns that object, or `fresh` if nobody holds one any more.
std::shared_ptr<void> Attach(Device& device, std::shared_ptr<void> fresh);

}  // namespace shard8::cuda

#endif  // SHARD8_DEVICE_CUDA_ATTACHMENT_H_
