#ifndef SHARD8_COMM_NCCL_DEVICE_ORDER_H_
#define SHARD8_COMM_NCCL_DEVICE_ORDER_H_

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "comm/nccl/event_pool.h"
#include "device/device.h"

namespace shard8::comm::nccl {

// Thread-safe.
//
// The one order that NCCL requires of all operations on a device, whether or not their
// communicators are related, and the events that mark their ends.
class DeviceOrder {
 public:
  static std::shared_ptr<DeviceOrder> Of(Device& device);
  explicit DeviceOrder(Device& device) : events_(device) {}

  // `drop_complete` makes `holder` let go of the events that have been reached.
  void AddHolder(const void* holder, std::function<void()> drop_complete);
  void RemoveHolder(const void* holder);

  // Makes `stream` wait for the latest operation. Returns an event for the end of the next one.
  absl::StatusOr<std::shared_ptr<Event>> BeginOperation(Stream& stream);
  // Records that event, and makes its operation the latest.
  absl::Status EndOperation(Stream& stream, std::shared_ptr<Event> done);

  // Lets later operations reuse the events of those that are complete.
  absl::Status ReclaimEvents();

 private:
  std::mutex mutex_;
  EventPool events_;
  std::shared_ptr<Event> latest_;
  std::map<const void*, std::function<void()>> holders_;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_DEVICE_ORDER_H_
