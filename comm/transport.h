#ifndef SHARD8_COMM_TRANSPORT_H_
#define SHARD8_COMM_TRANSPORT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/alarm.h"
#include "comm/operation.h"
#include "comm/types.h"
#include "device/device.h"

namespace shard8::comm {

inline constexpr int kMaxColor = 1 << 30;

// Of an all-to-all-v, by peer. They make up all of its `send` and `receive`.
struct Pieces {
  std::vector<View> send;
  std::vector<View> receive;
};

// Threads pass every call between their cores. At this size, a `Seat` uses two cache lines for one.
struct Collective {
  enum class Kind : uint8_t {
    kAllGather,
    kReduceScatter,
    kAllReduce,
    kBroadcast,
    kAllToAll,
    kAllToAllV
  };

  Kind kind = Kind::kAllGather;
  ReduceOp op = ReduceOp::kSum;
  View send;
  View receive;
  Rank root;
  float divisor = 1;  // Of each term of an FP32 reduce-scatter.
  std::shared_ptr<const Pieces> pieces;
};

// Without their group and sequence number.
Operation OperationOf(const Collective& collective, const Label& label);
Operation OperationOf(const Message& message);

// What all ranks of an operation must agree on. That is a collective's signature, and for both
// sides of a transfer `transfer of 512 bf16 for "activations"`.
std::string SharedSignature(Operation operation);

// The same in every process, unlike Abseil's hashes.
uint64_t HashText(uint64_t seed, std::string_view text);

// An operation that has been issued. The back end sets `complete`, on any thread.
struct Record {
  explicit Record(Operation&& issued);

  const Operation operation;
  const uint64_t digest;  // A hash of all that `SharedSignature` says, without building that text.
  std::atomic<bool> complete = false;
};

absl::Status CheckOptions(const Options& options);

// The error that other ranks get when `rank` aborts.
absl::Status AbortedBy(Rank rank, const absl::Status& cause);

// An operation in flight. `Future` waits for it at least once before destroying it.
class Work {
 public:
  virtual ~Work() = default;
  virtual absl::Status Wait(Stream& stream) = 0;
};

// What a back end implements. `Communicator` checks the arguments and documents the contracts.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Device& device() const = 0;
  virtual Rank rank() const = 0;
  virtual int size() const = 0;
  virtual absl::Status status() const = 0;
  // Null unless a failure can come after a future's `Wait` has returned.
  virtual Alarm* alarm() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Work>> Start(Stream& stream, const Collective& collective,
                                                      std::shared_ptr<Record> record) = 0;
  // Each message has a record.
  virtual absl::StatusOr<std::unique_ptr<Work>> Exchange(
      Stream& stream, absl::Span<const Message> messages,
      absl::Span<const std::shared_ptr<Record>> records) = 0;
  // A negative `color` gives null.
  virtual absl::StatusOr<std::unique_ptr<Transport>> Split(int color, int key) = 0;
  virtual absl::Status ReserveWorkspaces(absl::Span<const int64_t> /*bytes*/) { return {}; }
  virtual absl::Status Await(Stream& stream) = 0;
  virtual void Abort(const absl::Status& cause) = 0;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_TRANSPORT_H_
