#ifndef SHARD8_COMM_NCCL_EVENT_POOL_H_
#define SHARD8_COMM_NCCL_EVENT_POOL_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "device/device.h"

namespace shard8::comm::nccl {

// Not thread-safe, though any thread may drop an event that was taken.
//
// Events return in `Reclaim`, and not as soon as they are dropped. So the number that a step needs
// does not depend on timing, and the first step creates them all.
class EventPool {
 public:
  explicit EventPool(Device& device) : device_(device) {}

  absl::StatusOr<std::shared_ptr<Event>> Take();

  // Takes back the events that nobody holds any more, and makes sure of as many spare ones as were
  // taken since the last call. `Take` calls it now and then, in case nothing else does.
  absl::Status Reclaim();

 private:
  absl::Status Reserve(size_t count);

  Device& device_;
  std::vector<std::shared_ptr<Event>> spare_;
  std::vector<std::shared_ptr<Event>> taken_;
  size_t newly_taken_ = 0;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_EVENT_POOL_H_
