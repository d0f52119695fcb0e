#ifndef SHARD8_COMM_COMMUNICATOR_H_
#define SHARD8_COMM_COMMUNICATOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/future.h"
#include "comm/operation.h"
#include "comm/types.h"
#include "device/device.h"

namespace shard8::comm {

class Comparer;
class History;
class Transport;
struct Collective;
struct Record;

// What one rank has issued on a communicator.
struct Traffic {
  int64_t all_gathers = 0;
  int64_t reduce_scatters = 0;
  int64_t all_reduces = 0;
  int64_t all_to_alls = 0;  // With `AllToAllV`.
  int64_t bytes_sent = 0;   // In those four, as a ring would send them.
};

// Not thread-safe, except for `Abort`, `status` and `RecentOperations`. One thread per rank issues
// operations, and all ranks issue their collectives in one order, across all of their
// communicators.
//
// One rank's end of a group. An operation starts after the work already queued on `stream`, and is
// ordered before later work only by its future. Buffers must not overlap except as stated.
//
// On NCCL, issuing an operation may block the host until its other ranks have issued theirs, but
// never past the deadline. Between processes that happens while NCCL connects, as in the first
// transfer with a peer. Among the threads of one process it always does.
//
// After a deadline, a mismatch or an abort, every operation fails on every rank of this
// communicator, and of all communicators related to it by `Split`.
class Communicator {
 public:
  // Not public. Users call a back end, such as `threads::CreateCommunicators`.
  Communicator(std::unique_ptr<Transport> transport, const Options& options);
  ~Communicator();

  Device& device() const;
  Rank rank() const;
  int size() const;
  const Traffic& traffic() const { return traffic_; }

  // Rank r's `send` lands in piece r of every `receive`. `send` may be this rank's own piece.
  absl::StatusOr<Future> AllGather(Stream& stream, View send, View receive, Label label = {});

  // Rank r receives the reduction of piece r of every `send`. `receive` may be that piece.
  absl::StatusOr<Future> ReduceScatter(Stream& stream, View send, View receive, ReduceOp op,
                                       Label label = {});

  // The same for the sum of FP32 `send / divisor`, with one divisor on all ranks. Threads and MPI
  // divide as they add, which saves a pass. NCCL overwrites `send`.
  absl::StatusOr<Future> DivideAndReduceScatter(Stream& stream, View send, View receive,
                                                float divisor, Label label = {});

  // Replaces `data` by its reduction over the ranks, with the same bits on all of them.
  absl::StatusOr<Future> AllReduceInPlace(Stream& stream, View data, ReduceOp op, Label label = {});

  // The functional form: leaves `input` untouched, and the future's `result()` is a new buffer.
  // Results are recycled, so repeating a call allocates nothing.
  absl::StatusOr<Future> AllReduce(Stream& stream, View input, ReduceOp op, Label label = {});

  absl::StatusOr<Future> Broadcast(Stream& stream, View data, Rank root, Label label = {});

  // Piece j of rank r's `send` lands in piece r of rank j's `receive`.
  absl::StatusOr<Future> AllToAll(Stream& stream, View send, View receive, Label label = {});

  // The same with a size for each rank, this one included. Rank a's piece for rank b has
  // `send_counts[b]` elements, which may be none, and b must give that as its `receive_counts[a]`.
  // Pieces lie one after another, in rank order, from the start of a view. The rest of the view is
  // left alone, and a view whose counts are all zero may be `View{}`. The future's `result()` is
  // the used front of `receive`. The spans are needed only during the call. All ranks call it, even
  // those with nothing to send or receive, and it never matches a `Send` or a `Receive`.
  //
  // If two ranks differ on a piece's size or type, the communicator fails with an error that names
  // both. NCCL finds that only with `Options::check_collectives`. Without it, the call may end at
  // the deadline or give wrong data, which `hash` does not show, since it leaves out the counts.
  absl::StatusOr<Future> AllToAllV(Stream& stream, View send, absl::Span<const int64_t> send_counts,
                                   View receive, absl::Span<const int64_t> receive_counts,
                                   Label label = {});

  // Transfers between two ranks match in the order in which they were issued. A send may have to
  // wait for its receive, so two ranks must not both send first. Its completion only frees `data`:
  // NCCL can buffer a small one, which the peer has then not yet received.
  absl::StatusOr<Future> Send(Stream& stream, View data, Rank peer, Label label = {});
  absl::StatusOr<Future> Receive(Stream& stream, View data, Rank peer, Label label = {});

  // Sends and receives that progress together, as two ranks that swap buffers need. The peers may
  // group theirs differently; nccl_communicator.h has a limit for the first transfer with a peer.
  absl::StatusOr<Future> Exchange(Stream& stream, absl::Span<const Message> messages);

  // Blocks until all ranks have called it. Those with one `color` form a new communicator, ordered
  // by `key` and then by rank. A rank with no color gets null. Records call the group by `name` and
  // its color.
  absl::StatusOr<std::unique_ptr<Communicator>> Split(std::optional<int> color, int key = 0,
                                                      std::string_view name = "group");

  // Returns the root's text, of at most 1 GiB. It blocks the host, so it is for set-up and reports.
  absl::StatusOr<std::string> BroadcastText(std::string_view text, Rank root, Label label = {});

  // Blocks until all ranks have called it. If their facts differ, all get an error that names the
  // first difference and both values. The communicator stays usable.
  absl::Status CheckAgreement(absl::Span<const Fact> facts);

  // Covers the signatures of all collectives so far, so it is the same on ranks that are in step.
  uint64_t hash() const { return hash_; }

  // Blocks until all ranks have called it. Names the first of their recent collectives that differs
  // between two ranks, if there is one.
  absl::Status FindMismatch();

  // This rank's last 1,024 operations on all related communicators, oldest first. It goes further
  // back if one of those before is not complete. After a failure, the first such is the stuck one.
  std::vector<Operation> RecentOperations() const;

  // Blocks the host until `stream` is done, or until a collective that it waits for has failed.
  absl::Status Await(Stream& stream);

  // Tells all ranks that this one has failed, so that none waits for it.
  void Abort(const absl::Status& cause);

  // The first failure that this rank knows of.
  absl::Status status() const;

  // Not public. On NCCL, which reports failures late, makes these fail together as splits do. Else
  // one could take the undefined result of another for a good one.
  static void JoinFailures(absl::Span<Communicator* const> groups);

  // Not public. The device memory through which related communicators pass texts and facts.
  static int64_t TextBufferBytes(int ranks);
  // Not public. On MPI, a reduce-scatter fetches the other ranks' pieces into a workspace. This
  // allocates workspaces of these sizes, the largest first. Other back ends need none.
  absl::Status ReserveWorkspaces(absl::Span<const int64_t> bytes);

 private:
  struct Result;

  Communicator(std::unique_ptr<Transport> transport, const Options& options,
               const Communicator* parent, std::string group);

  // Records and hashes a collective. `Announce` also compares it, if the options ask for that.
  std::shared_ptr<Record> Note(Operation&& operation);
  absl::StatusOr<std::shared_ptr<Record>> Announce(Operation&& operation);
  absl::StatusOr<Future> Start(Stream& stream, const Collective& collective, const Label& label);
  std::string NameOf(int64_t sequence) const;
  absl::StatusOr<std::shared_ptr<Result>> TakeResult(Stream& stream, View like);

  const Options options_;
  const std::shared_ptr<History> history_;
  const std::string group_;
  int64_t collectives_ = 0;
  int64_t transfers_ = 0;
  uint64_t hash_;
  Traffic traffic_;
  std::vector<std::shared_ptr<Result>> results_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Comparer> comparer_;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_COMMUNICATOR_H_
