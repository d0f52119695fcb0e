#ifndef SHARD8_COMM_WAIT_CLOCK_H_
#define SHARD8_COMM_WAIT_CLOCK_H_

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>

#include "absl/time/time.h"

namespace shard8::comm {

// Thread-safe.
//
// Measures waits against a timeout, and leaves out time in which the process was suspended, as by
// Ctrl-Z or a scheduler: the other ranks were most likely suspended too. It takes any long gap
// between two readings for such time, so a thread that waits must read it once in each `interval`.
class WaitClock {
 public:
  explicit WaitClock(absl::Duration timeout)
      : timeout_(timeout), longest_gap_(std::min(timeout / 4, absl::Seconds(1))) {}

  std::chrono::nanoseconds interval() const { return absl::ToChronoNanoseconds(longest_gap_ / 2); }

  // Since this was created.
  absl::Duration Elapsed() {
    const std::lock_guard lock(mutex_);
    const auto now = std::chrono::steady_clock::now();
    return elapsed_ += std::min(absl::FromChrono(now - std::exchange(read_, now)), longest_gap_);
  }

  bool TimedOut() { return Elapsed() >= timeout_; }

 private:
  const absl::Duration timeout_;
  const absl::Duration longest_gap_;
  std::mutex mutex_;
  std::chrono::steady_clock::time_point read_ = std::chrono::steady_clock::now();
  absl::Duration elapsed_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_WAIT_CLOCK_H_
