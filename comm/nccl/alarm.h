#ifndef SHARD8_COMM_NCCL_ALARM_H_
#define SHARD8_COMM_NCCL_ALARM_H_

#include <mutex>

#include "absl/status/status.h"

namespace shard8::comm::nccl {

// Thread-safe. The first failure among ranks of one process, which all of them watch. Ranks in
// other processes learn of one from NCCL, or at their deadline.
class Alarm {
 public:
  void Raise(const absl::Status& error) {
    const std::lock_guard lock(mutex_);
    status_.Update(error);
  }

  absl::Status status() const {
    const std::lock_guard lock(mutex_);
    return status_;
  }

 private:
  mutable std::mutex mutex_;
  absl::Status status_;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_ALARM_H_
