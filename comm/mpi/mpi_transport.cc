#include "comm/mpi/mpi_transport.h"

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/kernels.h"
#include "comm/mpi/all_reducer.h"
#include "comm/mpi/session.h"

namespace shard8::comm::mpi {
namespace {

using Kind = Collective::Kind;

constexpr uint64_t kTags = 32768;  // Every MPI has this many.

// One MPI element of any number of bytes. It may go while an operation still uses it.
class Block {
 public:
  Block(int64_t bytes, int max_count) {
    if (bytes <= max_count) {
      MPI_Type_contiguous(static_cast<int>(bytes), MPI_BYTE, &type_);
    } else {
      const std::array<int, 2> counts = {static_cast<int>(bytes / max_count),
                                         static_cast<int>(bytes % max_count)};
      const std::array<MPI_Aint, 2> offsets = {0, bytes - counts[1]};
      std::array<MPI_Datatype, 2> parts = {MPI_DATATYPE_NULL, MPI_BYTE};
      MPI_Type_contiguous(max_count, MPI_BYTE, parts.data());
      MPI_Type_create_struct(2, counts.data(), offsets.data(), parts.data(), &type_);
      MPI_Type_free(parts.data());
    }
    MPI_Type_commit(&type_);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { MPI_Type_free(&type_); }

  MPI_Datatype type() const { return type_; }

 private:
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
};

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
    ABSL_ASSIGN_OR_RETURN(auto stream, session->device().CreateStream());
    return std::make_unique<MpiTransport>(
        std::move(session), comm, max_count,
        std::make_shared<AllReducer>(for_all_reduces, std::move(stream), max_count));
  }

  MpiTransport(std::shared_ptr<Session> session, MPI_Comm comm, int max_count,
               std::shared_ptr<AllReducer> all_reducer)
      : session_(std::move(session)),
        comm_(comm),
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
    if ((size_ == 1 && call.divisor == 1) || call.send.empty()) {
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
    const auto& [kind, send, receive, op, root, divisor] = call;
    const Block piece(send.bytes() / (kind == Kind::kAllToAll ? size_ : 1), max_count_);
    MPI_Datatype type = piece.type();
    if (kind == Kind::kBroadcast) {
      return MPI_Ibcast(send.data, 1, type, root.value(), comm_, request);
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
    const auto& [kind, send, receive, op, root, divisor] = call;
    if (all_reducer_->Suits(send)) {
      all_reducer_->Enqueue(call, flight);
      return MPI_SUCCESS;
    }
    MPI_Datatype integer = send.dtype == DType::kU32 ? MPI_UINT32_T : MPI_UINT64_T;
    return MPI_Iallreduce(send.data == receive.data ? MPI_IN_PLACE : send.data, receive.data,
                          static_cast<int>(send.count),
                          send.dtype == DType::kF32 ? MPI_FLOAT : integer,
                          op == ReduceOp::kSum ? MPI_SUM : MPI_MAX, comm_, flight.NewRequest());
  }

  std::shared_ptr<Session> session_;
  MPI_Comm comm_;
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
