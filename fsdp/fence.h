#ifndef SHARD8_FSDP_FENCE_H_
#define SHARD8_FSDP_FENCE_H_

#include <map>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "device/device.h"

namespace shard8::fsdp {

// The latest use of a buffer on each stream that has touched it.
class Fence {
 public:
  absl::Status Mark(Stream& stream) {
    std::unique_ptr<Event>& event = events_[&stream];
    if (event == nullptr) {
      ABSL_ASSIGN_OR_RETURN(event, stream.device().CreateEvent());
    }
    return stream.Record(*event);
  }

  // Orders later work on `stream` after every mark.
  absl::Status Guard(Stream& stream) const {
    for (const auto& [marked, event] : events_) {
      if (marked == &stream || event == nullptr) continue;
      ABSL_RETURN_IF_ERROR(stream.WaitFor(*event));
    }
    return absl::OkStatus();
  }

 private:
  // The keys are never followed. A new stream at a dead one's address is harmless, since destroying
  // a stream waits for it.
  std::map<const Stream*, std::unique_ptr<Event>> events_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_FENCE_H_
