#ifndef SHARD8_COMM_COMMUNICATOR_H_
#define SHARD8_COMM_COMMUNICATOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/future.h"
#include "comm/types.h"
#include "device/device.h"

namespace shard8::comm {

class Transport;
struct Collective;

// What one rank has issued on a communicator.
struct Traffic {
  int64_t all_gathers = 0;
  int64_t reduce_scatters = 0;
  int64_t all_reduces = 0;
  int64_t all_to_alls = 0;
  int64_t bytes_sent = 0;  // In those four, as a ring would send them.
};

// Not thread-safe, except for `Abort`. One thread per rank issues operations, and all ranks issue
// their collectives in one order, across all of their communicators.
//
// One rank's end of a group. An operation starts after the work already queued on `stream`, and is
// ordered before later work only by its future. `label` says what the operation is for: it appears
// in errors, and must be the same on all ranks. Buffers must not overlap except as stated.
//
// After a deadline, a mismatch or an abort, every operation fails on every rank of this
// communicator, and of all communicators related to it by `Split`.
class Communicator {
 public:
  // Back ends call this; users call a back end, such as `threads::CreateCommunicators`.
  explicit Communicator(std::unique_ptr<Transport> transport);
  ~Communicator();

  Device& device() const;
  Rank rank() const;
  int size() const;
  const Traffic& traffic() const { return traffic_; }

  // Rank r's `send` lands in piece r of every `receive`. `send` may be this rank's own piece.
  absl::StatusOr<Future> AllGather(Stream& stream, View send, View receive,
                                   std::string_view label = "");

  // Rank r receives the reduction of piece r of every `send`. `receive` may be that piece.
  absl::StatusOr<Future> ReduceScatter(Stream& stream, View send, View receive, ReduceOp op,
                                       std::string_view label = "");

  // Replaces `data` by its reduction over the ranks, with the same bits on all of them.
  absl::StatusOr<Future> AllReduceInPlace(Stream& stream, View data, ReduceOp op,
                                          std::string_view label = "");

  // The functional form: leaves `input` untouched, and the future's `result()` is a new buffer.
  // Results are recycled, so repeating a call allocates nothing.
  absl::StatusOr<Future> AllReduce(Stream& stream, View input, ReduceOp op,
                                   std::string_view label = "");

  absl::StatusOr<Future> Broadcast(Stream& stream, View data, Rank root,
                                   std::string_view label = "");

  // Piece j of rank r's `send` lands in piece r of rank j's `receive`.
  absl::StatusOr<Future> AllToAll(Stream& stream, View send, View receive,
                                  std::string_view label = "");

  // Transfers between two ranks match in the order in which they were issued. A send is not
  // buffered: it completes only once the peer receives it.
  absl::StatusOr<Future> Send(Stream& stream, View data, Rank peer, std::string_view label = "");
  absl::StatusOr<Future> Receive(Stream& stream, View data, Rank peer, std::string_view label = "");

  // Sends and receives that progress together, as two ranks that swap buffers need.
  absl::StatusOr<Future> Exchange(Stream& stream, absl::Span<const Message> messages);

  // Blocks until all ranks have called it. Those with one `color` form a new communicator, ordered
  // by `key` and then by rank. A rank with no color gets null.
  absl::StatusOr<std::unique_ptr<Communicator>> Split(std::optional<int> color, int key = 0);

  // Blocks the host until `stream` is done, or until a collective that it waits for has failed.
  absl::Status Await(Stream& stream);

  // Tells all ranks that this one has failed, so that none waits for it.
  void Abort(const absl::Status& cause);

 private:
  struct Result;

  absl::StatusOr<Future> Start(Stream& stream, const Collective& collective);
  absl::StatusOr<std::shared_ptr<Result>> TakeResult(Stream& stream, View like);

  Traffic traffic_;
  std::vector<std::shared_ptr<Result>> results_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_COMMUNICATOR_H_
