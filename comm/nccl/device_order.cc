#include "comm/nccl/device_order.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "device/cuda/attachment.h"

namespace shard8::comm::nccl {

std::shared_ptr<DeviceOrder> DeviceOrder::Of(Device& device) {
  return std::static_pointer_cast<DeviceOrder>(
      cuda::Attach(device, std::make_shared<DeviceOrder>(device)));
}

void DeviceOrder::AddHolder(const void* holder, std::function<void()> drop_complete) {
  const std::lock_guard lock(mutex_);
  holders_[holder] = std::move(drop_complete);
}

void DeviceOrder::RemoveHolder(const void* holder) {
  const std::lock_guard lock(mutex_);
  holders_.erase(holder);
}

absl::StatusOr<std::shared_ptr<Event>> DeviceOrder::BeginOperation(Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (latest_ != nullptr) {
    ABSL_RETURN_IF_ERROR(stream.WaitFor(*latest_));
  }
  return events_.Take();
}

absl::Status DeviceOrder::EndOperation(Stream& stream, std::shared_ptr<Event> done) {
  ABSL_RETURN_IF_ERROR(stream.Record(*done));
  const std::lock_guard lock(mutex_);
  latest_ = std::move(done);
  return absl::OkStatus();
}

absl::Status DeviceOrder::ReclaimEvents() {
  const std::lock_guard lock(mutex_);
  for (const auto& [holder, drop_complete] : holders_) drop_complete();
  return events_.Reclaim();
}

}  // namespace shard8::comm::nccl
