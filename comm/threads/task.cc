#include "comm/threads/task.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "comm/piece_size.h"

namespace shard8::comm::threads {
namespace {

View Piece(View whole, int64_t index, int64_t pieces) {
  return whole.Slice(whole.count / pieces * index, whole.count / pieces);
}

absl::Status Reduce(absl::Span<const Seat> seats, const Seat& own, int64_t offset, View out) {
  if (out.empty()) return absl::OkStatus();
  if (seats.size() == 1 && own.call.divisor == 1) return own.lane->stream->Copy(own.call.send, out);
  std::vector<const void*> inputs;
  inputs.reserve(seats.size());
  for (const Seat& seat : seats) inputs.push_back(seat.call.send.Slice(offset, out.count).data);
  return own.lane->kernels->Reduce(*own.lane->stream, inputs, own.call.op, own.call.divisor, out);
}

// Each task reduces one range and hands it to everyone, so the operation can be in place.
absl::Status AllReduce(absl::Span<const Seat> seats, int task) {
  const Seat& own = seats[task];
  const int64_t count = own.call.send.count;
  const int64_t share = RoundUp(CeilDiv(count, std::ssize(seats)), kAlignment);
  const int64_t begin = std::min(count, share * task);
  const View out = own.call.receive.Slice(begin, std::min(share, count - begin));
  ABSL_RETURN_IF_ERROR(Reduce(seats, own, begin, out));
  for (const Seat& seat : seats) {
    ABSL_RETURN_IF_ERROR(own.lane->stream->Copy(out, seat.call.receive.Slice(begin, out.count)));
  }
  return absl::OkStatus();
}

// Each task fetches one rank's pieces. Nobody waits for a task that fails, so it checks them all
// before it queues a copy.
absl::Status AllToAllV(absl::Span<const Seat> seats, int task) {
  const Seat& own = seats[task];
  const auto sent_by = [&](int peer) { return seats[peer].call.pieces->send[task]; };
  for (int peer = 0; peer < std::ssize(seats); ++peer) {
    ABSL_RETURN_IF_ERROR(CheckPiece(own.record->operation, peer, PieceSize(sent_by(peer)), task,
                                    PieceSize(own.call.pieces->receive[peer])));
  }
  for (int peer = 0; peer < std::ssize(seats); ++peer) {
    ABSL_RETURN_IF_ERROR(own.lane->stream->Copy(sent_by(peer), own.call.pieces->receive[peer]));
  }
  return absl::OkStatus();
}

absl::Status MoveData(absl::Span<const Seat> seats, int task) {
  const Seat& own = seats[task];
  const Collective& call = own.call;
  const int64_t count = std::ssize(seats);
  Stream& stream = *own.lane->stream;
  switch (call.kind) {
    case Collective::Kind::kAllReduce:
      return AllReduce(seats, task);
    case Collective::Kind::kReduceScatter:
      return Reduce(seats, own, call.receive.count * task, call.receive);
    case Collective::Kind::kBroadcast:
      return stream.Copy(seats[call.root.value()].call.send, call.receive);
    case Collective::Kind::kAllToAllV:
      return AllToAllV(seats, task);
    case Collective::Kind::kAllGather:
    case Collective::Kind::kAllToAll:
      break;
  }
  for (int64_t peer = 0; peer < count; ++peer) {
    const View send = seats[peer].call.send;
    const View from = call.kind == Collective::Kind::kAllGather ? send : Piece(send, task, count);
    ABSL_RETURN_IF_ERROR(stream.Copy(from, Piece(call.receive, peer, count)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status QueueTask(absl::Span<const Seat> seats, int task) {
  Lane* lane = seats[task].lane;
  if (lane == nullptr) return absl::OkStatus();
  const std::lock_guard lock(lane->mutex);
  for (const Seat& seat : seats) ABSL_RETURN_IF_ERROR(lane->stream->WaitFor(*seat.ready));
  ABSL_RETURN_IF_ERROR(MoveData(seats, task));
  return lane->stream->Record(*seats[task].done);
}

}  // namespace shard8::comm::threads
