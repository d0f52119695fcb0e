#ifndef SHARD8_COMM_NCCL_DEVICE_ORDER_H_
#define SHARD8_COMM_NCCL_DEVICE_ORDER_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "comm/nccl/alarm.h"
#include "device/device.h"

namespace shard8::comm::nccl {

// Thread-safe.
//
// The one order that NCCL requires of all operations on a device, whether or not their
// communicators are related.
class DeviceOrder {
 public:
  // A communicator and its splits.
  struct Member {
    std::shared_ptr<Alarm> alarm;
    std::atomic<int> in_flight = 0;  // Operations that are not known to be complete.
  };

  static std::shared_ptr<DeviceOrder> Of(Device& device);

  // Membership ends with the result, or when a failure spreads.
  std::shared_ptr<Member> Join(std::shared_ptr<Alarm> alarm);

  absl::Status WaitForLatest(Stream& stream);
  void SetLatest(std::shared_ptr<Event> done);

  // An operation that is cut short leaves wrong data to those after it. So if a member has failed
  // with some in flight, this fails all the others.
  void SpreadFailure();

 private:
  std::mutex mutex_;
  std::shared_ptr<Event> latest_;
  std::vector<std::weak_ptr<Member>> members_;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_DEVICE_ORDER_H_
