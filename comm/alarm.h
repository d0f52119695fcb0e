#ifndef SHARD8_COMM_ALARM_H_
#define SHARD8_COMM_ALARM_H_

#include <memory>
#include <mutex>
#include <set>

#include "absl/status/status.h"

namespace shard8::comm {

// Thread-safe. The first failure among ranks of one process, which all of them watch.
class Alarm {
 public:
  void Raise(const absl::Status& error) {
    const std::lock_guard lock(own_->mutex);
    own_->status.Update(error);
  }

  // From now on, raising `other` raises this one too.
  void Follow(const Alarm& other) {
    const std::lock_guard lock(mutex_);
    if (&other != this) followed_.insert(other.own_);
  }

  absl::Status status() {
    const std::lock_guard lock(mutex_);
    for (const std::shared_ptr<State>& other : followed_) Raise(other->Read());
    return own_->Read();
  }

 private:
  struct State {
    absl::Status Read() {
      const std::lock_guard lock(mutex);
      return status;
    }

    std::mutex mutex;
    absl::Status status;
  };

  const std::shared_ptr<State> own_ = std::make_shared<State>();
  std::mutex mutex_;
  std::set<std::shared_ptr<State>> followed_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_ALARM_H_
