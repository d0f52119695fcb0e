#include "comm/mpi/mpi_transport.h"

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/kernels.h"
#include "comm/mpi/all_reducer.h"
#include "comm/mpi/block.h"
#include "comm/mpi/session.h"
#include "comm/piece_size.h"

namespace shard8::comm::mpi {
namespace {

using Kind = Collective::Kind;

constexpr uint64_t kTags = 32768;  // Every MPI has this many.

// Posts the pieces of an all-to-all-v that go between ranks. Returns MPI's result.
int PostPieces(const Collective& call, int rank, MPI_Comm comm, int max_count, Flight& flight) {
  const auto tag = static_cast<int>(flight.record->operation.sequence % kTags);
  int result = MPI_SUCCESS;
  for (int peer = 0; peer < std::ssize(call.pieces->send); ++peer) {
    if (peer == rank) continue;
    if (const View in = call.pieces->receive[peer]; !in.empty() && result == MPI_SUCCESS) {
      const Block block(in.bytes(), max_count);
      result = MPI_Irecv(in.data, 1, block.type(), peer, tag, comm, flight.NewRequest());
    }
    if (const View out = call.pieces->send[peer]; !out.empty() && result == MPI_SUCCESS) {
      const Block block(out.bytes(), max_count);
      result = MPI_Isend(out.data, 1, block.type(), peer, tag, comm, flight.NewRequest());
    }
  }
  return result;
}

class MpiWork final : public Work {
 public:
  explicit MpiWork(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  Flight& AddFlight(const std::shared_ptr<Record>& record) {
    return *flights_.emplace_back(std::make_shared<Flight>(record->operation.Signature(), record));
  }
  absl::Status Launch(int result) { return session_->Launch(flights_.back(), result); }

  // What is left to do on this rank once MPI has finished.
  void Then(std::function<absl::Status(Stream&)> finish) { finish_ = std::move(finish); }

  absl::Status Wait(Stream& stream) override {
    for (const auto& flight : flights_) ABSL_RETURN_IF_ERROR(session_->Wait(*flight));
    absl::Status status = finish_ ? std::exchange(finish_, nullptr)(stream) : absl::OkStatus();
    flights_.clear();  // Frees the workspace for the next operation.
    return status;
  }

 private:
  std::shared_ptr<Session> session_;
  std::vector<std::shared_ptr<Flight>> flights_;
  std::function<absl::Status(Stream&)> finish_;
};

class MpiTransport final : public Transport {
 public:
  // Collective.
  static absl::StatusOr<std::unique_ptr<Transport>> Create(std::shared_ptr<Session> session,
                                                           MPI_Comm comm, int max_count) {
    ABSL_ASSIGN_OR_RETURN(MPI_Comm for_all_reduces, session->Duplicate(comm));
    ABSL_ASSIGN_OR_RETURN(MPI_Comm for_pieces, session->Duplicate(comm));
    ABSL_ASSIGN_OR_RETURN(auto stream, session->device().CreateStream());
    return std::make_unique<MpiTransport>(
        std::move(session), comm, for_pieces, max_count,
        std::make_shared<AllReducer>(for_all_reduces, std::move(stream), max_count));
  }

  MpiTransport(std::shared_ptr<Session> session, MPI_Comm comm, MPI_Comm for_pieces, int max_count,
               std::shared_ptr<AllReducer> all_reducer)
      : session_(std::move(session)),
        comm_(comm),
        for_pieces_(for_pieces),
        max_count_(max_count),
        all_reducer_(std::move(all_reducer)) {
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }

  Device& device() const override { return session_->device(); }
  Rank rank() const override { return Rank(rank_); }
  int size() const override { return size_; }
  absl::Status status() const override { return session_->status(); }
  Alarm* alarm() const override { return nullptr; }

  absl::StatusOr<std::unique_ptr<Work>> Start(Stream& stream, const Collective& call,
                                              std::shared_ptr<Record> record) override {
    ABSL_RETURN_IF_ERROR(session_->Poll());
    auto work = std::make_unique<MpiWork>(session_);
    Flight& flight = work->AddFlight(record);
    absl::StatusOr<int> result = MPI_SUCCESS;
    if (call.kind == Kind::kAllToAllV) {
      ABSL_RETURN_IF_ERROR(stream.Copy(call.pieces->send[rank_], call.pieces->receive[rank_]));
      result = AllToAllV(call, flight);
    } else if ((size_ == 1 && call.divisor == 1) || call.send.empty()) {
      work->Then([call](Stream& stream) { return stream.Copy(call.send, call.receive); });
    } else if (call.kind == Kind::kReduceScatter) {
      result = ReduceScatter(call, flight, *work);
    } else if (call.kind == Kind::kAllReduce) {
      result = AllReduce(call, flight);
    } else {
      ABSL_RETURN_IF_ERROR(CopyOwnPiece(stream, call));
      result = Move(call, flight.NewRequest());
    }
    ABSL_RETURN_IF_ERROR(result.status());
    ABSL_RETURN_IF_ERROR(work->Launch(*result));
    return work;
  }

  // A tag carries a hash of what the receiver should expect.
  absl::StatusOr<std::unique_ptr<Work>> Exchange(
      Stream& /*stream*/, absl::Span<const Message> messages,
      absl::Span<const std::shared_ptr<Record>> records) override {
    ABSL_RETURN_IF_ERROR(session_->Poll());
    auto work = std::make_unique<MpiWork>(session_);
    for (size_t i = 0; i < messages.size(); ++i) {
      const auto& [direction, view, peer, label] = messages[i];
      const auto tag = static_cast<int>(records[i]->digest % kTags);
      const Block block(view.bytes(), max_count_);
      const bool sends = direction == Message::Direction::kSend;
      Flight& flight = work->AddFlight(records[i]);
      if (!sends) flight.expected_tag = tag;
      MPI_Request* request = flight.NewRequest();
      ABSL_RETURN_IF_ERROR(work->Launch(
          sends
              ? MPI_Issend(view.data, 1, block.type(), peer.value(), tag, comm_, request)
              : MPI_Irecv(view.data, 1, block.type(), peer.value(), MPI_ANY_TAG, comm_, request)));
    }
    return work;
  }

  absl::StatusOr<std::unique_ptr<Transport>> Split(int color, int key) override {
    ABSL_ASSIGN_OR_RETURN(MPI_Comm child,
                          session_->Split(comm_, color < 0 ? MPI_UNDEFINED : color, key));
    if (child == MPI_COMM_NULL) return nullptr;
    return Create(session_, child, max_count_);
  }

  absl::Status ReserveWorkspaces(absl::Span<const int64_t> bytes) override {
    std::vector<std::shared_ptr<Buffer>> taken;
    for (const int64_t size : bytes) {
      ABSL_ASSIGN_OR_RETURN(taken.emplace_back(), session_->TakeWorkspace(size));
    }
    return absl::OkStatus();
  }

  // A CPU stream is always done.
  absl::Status Await(Stream& /*stream*/) override { return session_->Poll(); }

  void Abort(const absl::Status& cause) override { session_->Abort(cause); }

 private:
  // The stream's copy is faster than MPI's.
  absl::Status CopyOwnPiece(Stream& stream, const Collective& call) const {
    if (call.kind != Kind::kAllGather) return absl::OkStatus();
    return stream.Copy(call.send, call.receive.Slice(call.send.count * rank_, call.send.count));
  }

  int Move(const Collective& call, MPI_Request* request) const {
    const Kind kind = call.kind;
    const View send = call.send, receive = call.receive;
    const Block piece(send.bytes() / (kind == Kind::kAllToAll ? size_ : 1), max_count_);
    MPI_Datatype type = piece.type();
    if (kind == Kind::kBroadcast) {
      return MPI_Ibcast(send.data, 1, type, call.root.value(), comm_, request);
    }
    if (kind == Kind::kAllToAll) {
      return MPI_Ialltoall(send.data, 1, type, receive.data, 1, type, comm_, request);
    }
    return MPI_Iallgather(MPI_IN_PLACE, 1, type, receive.data, 1, type, comm_, request);
  }

  // Open MPI's own reduces all pieces on one rank, which takes six times as long as an all-gather.
  // This fetches the other ranks' parts of this rank's piece, and adds them here.
  absl::StatusOr<int> ReduceScatter(const Collective& call, Flight& flight, MpiWork& work) {
    const int64_t bytes = call.receive.bytes();
    ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(device()));
    ABSL_ASSIGN_OR_RETURN(flight.workspace, session_->TakeWorkspace(bytes * (size_ - 1)));
    const View fetched = flight.workspace->view();
    flight.arguments.resize(3 * size_);
    int* counts = flight.arguments.data();
    int* sent_from = counts + size_;
    int* fetched_to = sent_from + size_;
    std::vector<const void*> parts(size_);
    for (int peer = 0; peer < size_; ++peer) {
      counts[peer] = peer == rank_ ? 0 : 1;
      sent_from[peer] = peer;
      fetched_to[peer] = peer > rank_ ? peer - 1 : peer;
      parts[peer] = peer == rank_ ? call.send.Slice(call.receive.count * peer, 0).data
                                  : fetched.Slice(bytes * fetched_to[peer], 0).data;
    }
    work.Then([=, parts = std::move(parts)](Stream& stream) {
      return kernels->Reduce(stream, parts, call.op, call.divisor, call.receive);
    });
    const Block piece(bytes, max_count_);
    return MPI_Ialltoallv(call.send.data, counts, sent_from, piece.type(), fetched.data, counts,
                          fetched_to, piece.type(), comm_, flight.NewRequest());
  }

  int AllReduce(const Collective& call, Flight& flight) const {
    const View send = call.send, receive = call.receive;
    if (all_reducer_->Suits(send)) {
      all_reducer_->Enqueue(call, flight);
      return MPI_SUCCESS;
    }
    MPI_Datatype integer = send.dtype == DType::kU32 ? MPI_UINT32_T : MPI_UINT64_T;
    return MPI_Iallreduce(
        send.data == receive.data ? MPI_IN_PLACE : send.data, receive.data,
        static_cast<int>(send.count), send.dtype == DType::kF32 ? MPI_FLOAT : integer,
        call.op == ReduceOp::kSum ? MPI_SUM : MPI_MAX, comm_, flight.NewRequest());
  }

  // MPI's own hangs, or takes a later call's data, if two ranks differ on a size. So the sizes go
  // first. Calls in flight may then post their pieces in any order, which the tags sort out.
  int AllToAllV(const Collective& call, Flight& flight) const {
    // This rank's for each peer, and then each peer's for this rank.
    const auto sizes = std::make_shared<std::vector<PeerSizes>>(2 * size_);
    for (int peer = 0; peer < size_; ++peer) {
      (*sizes)[peer] = {PieceSize(call.pieces->send[peer]), PieceSize(call.pieces->receive[peer])};
    }
    flight.posted_all = false;
    // The flight may outlive this transport.
    flight.post_more = [call, sizes, rank = rank_, size = size_, comm = for_pieces_,
                        max_count = max_count_](Flight& flight) -> absl::StatusOr<int> {
      const Operation& operation = flight.record->operation;
      for (int peer = 0; peer < size; ++peer) {
        const PeerSizes own = (*sizes)[peer], theirs = (*sizes)[size + peer];
        ABSL_RETURN_IF_ERROR(CheckPiece(operation, rank, own.sent, peer, theirs.expected));
        ABSL_RETURN_IF_ERROR(CheckPiece(operation, peer, theirs.sent, rank, own.expected));
      }
      flight.posted_all = true;
      return PostPieces(call, rank, comm, max_count, flight);
    };
    return MPI_Ialltoall(sizes->data(), sizeof(PeerSizes), MPI_BYTE, sizes->data() + size_,
                         sizeof(PeerSizes), MPI_BYTE, comm_, flight.NewRequest());
  }

  std::shared_ptr<Session> session_;
  MPI_Comm comm_;
  MPI_Comm for_pieces_;  // Of all-to-all-vs. On `comm_`, a `Receive` would take any tag.
  const int max_count_;
  std::shared_ptr<AllReducer> all_reducer_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> CreateTransport(Device& device, MPI_Comm comm,
                                                           absl::Duration timeout,
                                                           std::unique_ptr<Deputy> initializer,
                                                           int max_count) {
  ABSL_ASSIGN_OR_RETURN(auto session,
                        Session::Create(device, comm, timeout, std::move(initializer)));
  ABSL_ASSIGN_OR_RETURN(MPI_Comm own, session->Duplicate(comm));
  return MpiTransport::Create(std::move(session), own, max_count);
}

}  // namespace shard8::comm::mpi
