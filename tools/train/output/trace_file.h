#ifndef SHARD8_TOOLS_TRAIN_OUTPUT_TRACE_FILE_H_
#define SHARD8_TOOLS_TRAIN_OUTPUT_TRACE_FILE_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "comm/communicator.h"
#include "device/trace.h"
#include "tools/train/output/run_folder.h"

namespace shard8::train {

// Not thread-safe. The communicator must outlive it.
//
// One rank's trace, and its way into the trace.json that rank 0 writes for all. The other ranks
// pass no folder.
class TraceFile {
 public:
  static constexpr int64_t kMaxBytes = 256 << 20;

  // Collective.
  static absl::StatusOr<std::unique_ptr<TraceFile>> Create(comm::Communicator& ranks);

  Trace& trace() { return trace_; }

  // Collective. Appends what has happened since the last call, until the file has `kMaxBytes`.
  absl::Status Flush(const RunFolder* folder);
  // Makes the file whole JSON. Viewers also open the one that a killed run leaves.
  absl::Status Close(const RunFolder* folder) const;

 private:
  TraceFile(comm::Communicator& ranks, absl::Time start)
      : ranks_(ranks), trace_(ranks.device(), start) {}

  comm::Communicator& ranks_;
  Trace trace_;
  int64_t bytes_ = 0;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OUTPUT_TRACE_FILE_H_
