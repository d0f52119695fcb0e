#include "comm/nccl/device_order.h"

#include <utility>

#include "device/cuda/attachment.h"

namespace shard8::comm::nccl {

std::shared_ptr<DeviceOrder> DeviceOrder::Of(Device& device) {
  return std::static_pointer_cast<DeviceOrder>(
      cuda::Attach(device, std::make_shared<DeviceOrder>()));
}

std::shared_ptr<DeviceOrder::Member> DeviceOrder::Join(std::shared_ptr<Alarm> alarm) {
  SpreadFailure();  // An earlier failure is not the new member's.
  const std::lock_guard lock(mutex_);
  std::erase_if(members_, [](const auto& member) { return member.expired(); });
  auto member = std::make_shared<Member>(std::move(alarm));
  members_.push_back(member);
  return member;
}

absl::Status DeviceOrder::WaitForLatest(Stream& stream) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Event> latest = latest_;
  lock.unlock();  // A CUDA call may block, and the deadlines need the lock.
  return latest == nullptr ? absl::OkStatus() : stream.WaitFor(*latest);
}

void DeviceOrder::SetLatest(std::shared_ptr<Event> done) {
  const std::lock_guard lock(mutex_);
  latest_.swap(done);
}

void DeviceOrder::SpreadFailure() {
  const std::lock_guard lock(mutex_);
  absl::Status failure;
  for (const std::weak_ptr<Member>& entry : members_) {
    const auto member = entry.lock();
    if (member != nullptr && member->in_flight > 0) failure.Update(member->alarm->status());
  }
  if (failure.ok()) return;
  for (const std::weak_ptr<Member>& entry : std::exchange(members_, {})) {
    if (const auto member = entry.lock()) member->alarm->Raise(failure);
  }
}

}  // namespace shard8::comm::nccl
