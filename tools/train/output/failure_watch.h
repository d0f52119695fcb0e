#ifndef SHARD8_TOOLS_TRAIN_OUTPUT_FAILURE_WATCH_H_
#define SHARD8_TOOLS_TRAIN_OUTPUT_FAILURE_WATCH_H_

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "comm/communicator.h"

namespace shard8::train {

// Thread-safe. The communicator must outlive it.
//
// Reports one rank's failure. If the communicator has failed and this still exists some seconds
// later, the rank is held up in a call that cannot be interrupted, and this calls `give_up`.
class FailureWatch {
 public:
  // `give_up` is optional.
  FailureWatch(comm::Communicator& ranks, std::function<void(const absl::Status&)> give_up);
  ~FailureWatch();

  // Until the run has a folder, no file is written.
  void SetFolder(std::filesystem::path folder);

  // Writes the rank's recent operations to the folder. Returns the error, with the operation that
  // was stuck and the name of that file.
  absl::Status Report(const absl::Status& error);

 private:
  // Returns false when the thread should end.
  bool Pause(absl::Duration time);

  comm::Communicator& ranks_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::filesystem::path folder_;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OUTPUT_FAILURE_WATCH_H_
