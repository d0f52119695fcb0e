#include "comm/mpi/all_reducer.h"

#include <algorithm>
#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/status/status_macros.h"
#include "comm/kernels.h"
#include "device/cpu/cache.h"

namespace shard8::comm::mpi {
namespace {

constexpr int64_t kRoundBytes = 512 << 10;
constexpr int64_t kMinPieceBytes = 16 << 10;

int Swap(View send, View receive, int peer, MPI_Comm comm, Flight& flight) {
  const int result = MPI_Irecv(receive.data, static_cast<int>(receive.bytes()), MPI_BYTE, peer, 0,
                               comm, flight.NewRequest());
  if (result != MPI_SUCCESS) return result;
  return MPI_Isend(send.data, static_cast<int>(send.bytes()), MPI_BYTE, peer, 0, comm,
                   flight.NewRequest());
}

}  // namespace

AllReducer::AllReducer(MPI_Comm comm, std::unique_ptr<Stream> stream, int max_bytes)
    : comm_(comm), stream_(std::move(stream)) {
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
  piece_bytes_ = std::min<int64_t>(std::max(kRoundBytes / size_, kMinPieceBytes), max_bytes);
  piece_bytes_ -= piece_bytes_ % cpu::kCacheLine;
}

bool AllReducer::Suits(View input) const {
  return SizeOf(input.dtype) == 2 ||
         input.bytes() >= size_ * std::min(kMinPieceBytes, piece_bytes_);
}

void AllReducer::Enqueue(const Collective& call, Flight& flight) {
  fetched_.resize(size_ * piece_bytes_);
  const int64_t rounds = CeilDiv(call.send.bytes(), size_ * piece_bytes_);
  // Each call fetches a round's pieces while it shares the sums of the round before.
  flight.post_more = [self = shared_from_this(), call, rounds, ticket = enqueued_++,
                      round = int64_t{0}](Flight& own) mutable -> absl::StatusOr<int> {
    if (self->turn_ != ticket) return MPI_SUCCESS;
    if (round > 0) {
      ABSL_RETURN_IF_ERROR(self->Add(call, round - 1));
      const int result = self->Share(call, round - 1, own);
      if (result != MPI_SUCCESS) return result;
    }
    if (round < rounds) return self->Fetch(call, round++, own);
    own.posted_all = true;
    ++self->turn_;
    return MPI_SUCCESS;
  };
  flight.posted_all = false;
}

View AllReducer::PieceOf(View all, int64_t round, int rank) const {
  const int64_t whole = piece_bytes_ / SizeOf(all.dtype);
  const int64_t first = round * size_ * whole;
  // The last round is shared evenly too.
  const int64_t count = std::min(whole, CeilDiv(all.count - first, size_));
  const int64_t begin = std::min(first + rank * count, all.count);
  return all.Slice(begin, std::min(count, all.count - begin));
}

int AllReducer::Fetch(const Collective& call, int64_t round, Flight& flight) {
  View part = PieceOf(call.send, round, rank_);
  int result = MPI_SUCCESS;
  for (int step = 1; step < size_ && result == MPI_SUCCESS; ++step) {
    const int peer = (rank_ + step) % size_;
    part.data = &fetched_[peer * piece_bytes_];
    result = Swap(PieceOf(call.send, round, peer), part, peer, comm_, flight);
  }
  return result;
}

absl::Status AllReducer::Add(const Collective& call, int64_t round) {
  absl::FixedArray<const void*> parts(size_);
  for (int peer = 0; peer < size_; ++peer) parts[peer] = &fetched_[peer * piece_bytes_];
  parts[rank_] = PieceOf(call.send, round, rank_).data;
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream_->device()));
  return kernels->Reduce(*stream_, parts, call.op, call.divisor,
                         PieceOf(call.receive, round, rank_));
}

int AllReducer::Share(const Collective& call, int64_t round, Flight& flight) const {
  int result = MPI_SUCCESS;
  for (int step = 1; step < size_ && result == MPI_SUCCESS; ++step) {
    const int peer = (rank_ + step) % size_;
    result = Swap(PieceOf(call.receive, round, rank_), PieceOf(call.receive, round, peer), peer,
                  comm_, flight);
  }
  return result;
}

}  // namespace shard8::comm::mpi
