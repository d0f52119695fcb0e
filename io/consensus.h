#ifndef SHARD8_IO_CONSENSUS_H_
#define SHARD8_IO_CONSENSUS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"

namespace shard8::io {

// Not thread-safe. The communicator must outlive it.
//
// Turns what single ranks have learnt on the host into one decision. Its calls are collective and
// wait for the stream, so they belong between steps.
class Consensus {
 public:
  static constexpr int64_t kDeviceBytes = 8 << 10;

  static absl::StatusOr<Consensus> Create(comm::Communicator& ranks);

  comm::Communicator& ranks() const { return *ranks_; }
  bool is_first() const { return ranks_->rank() == comm::Rank(0); }

  // The error of the first rank that has one, on all ranks; or the communicator's.
  absl::Status Agree(Stream& stream, const absl::Status& local);

  // Replaces each value by the largest that any rank has in its place.
  absl::Status Largest(Stream& stream, absl::Span<uint64_t> values);

 private:
  explicit Consensus(comm::Communicator& ranks) : ranks_(&ranks) {}

  comm::Communicator* ranks_;
  Buffer on_device_;
  Buffer on_host_;
};

}  // namespace shard8::io

#endif  // SHARD8_IO_CONSENSUS_H_
