#include "comm/arguments.h"

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"

namespace shard8::comm {
namespace {

using Kind = Collective::Kind;

std::string_view BrokenPieceRule(View piece, View whole, Rank rank, int size) {
  if (whole.count != piece.count * size) return "the whole must hold one piece for each rank";
  const bool in_place = piece.data == whole.Slice(rank.value() * piece.count, 0).data;
  return in_place || !Overlap(piece, whole) ? "" : "only this rank's own piece may overlap";
}

std::string_view BrokenRule(const Collective& call, Rank rank, int size) {
  if (!IsValid(call.send) || !IsValid(call.receive)) return "a view is null or has a negative size";
  if (call.send.dtype != call.receive.dtype) return "the two views differ in type";
  const bool reduces = call.kind == Kind::kReduceScatter || call.kind == Kind::kAllReduce;
  if (reduces && SizeOf(call.send.dtype) == 1) return "8-bit values cannot be reduced";
  if (call.divisor != 1 && call.send.dtype != DType::kF32) return "only fp32 can be divided";
  switch (call.kind) {
    case Kind::kAllGather:
      return BrokenPieceRule(call.send, call.receive, rank, size);
    case Kind::kReduceScatter:
      return BrokenPieceRule(call.receive, call.send, rank, size);
    case Kind::kBroadcast:
      return call.root.value() >= 0 && call.root.value() < size ? "" : "there is no such rank";
    case Kind::kAllToAll:
      if (call.send.count != call.receive.count || call.send.count % size != 0) {
        return "both views must hold one piece for each rank";
      }
      return Overlap(call.send, call.receive) ? "the two views overlap" : "";
    case Kind::kAllToAllV:
      if (call.pieces->send[rank.value()].count != call.pieces->receive[rank.value()].count) {
        return "this rank's send count and receive count for itself differ";
      }
      if (call.send.empty() || call.receive.empty()) break;
      return Overlap(call.send, call.receive) ? "the used parts of the two views overlap" : "";
    case Kind::kAllReduce:
      break;
  }
  return "";
}

std::string_view BrokenRule(const Message& message, Rank rank, int size) {
  if (!IsValid(message.view)) return "the view is null or has a negative size";
  const bool exists = message.peer.value() >= 0 && message.peer.value() < size;
  return exists && message.peer != rank ? "" : "the peer must be another rank";
}

std::string BrokenCountRule(std::string_view side, View view, absl::Span<const int64_t> counts,
                            int size) {
  if (!IsValid(view)) return absl::StrCat("the ", side, " view is null or has a negative size");
  if (std::ssize(counts) != size) {
    return absl::StrCat("there must be one ", side, " count for each rank, not ", counts.size());
  }
  int64_t left = view.count;
  for (int peer = 0; peer < size; ++peer) {
    if (counts[peer] < 0 || counts[peer] > left) {
      return absl::StrCat("the ", side, " count for rank ", peer, " is ", counts[peer],
                          ", but must be from 0 to ", left, ", which is what the ranks before it ",
                          "leave of the view's ", view.count, " elements");
    }
    left -= counts[peer];
  }
  return "";
}

// Shortens `view` to the pieces that it returns.
std::vector<View> CutFront(View& view, absl::Span<const int64_t> counts) {
  std::vector<View> pieces;
  pieces.reserve(counts.size());
  view.count = 0;
  for (const int64_t count : counts) {
    pieces.push_back(view.Slice(view.count, count));
    view.count += count;
  }
  return pieces;
}

absl::Status Refusal(const Transport& transport, const Operation& operation,
                     std::string_view rule) {
  return absl::InvalidArgumentError(absl::StrCat("rank ", transport.rank(), " of ",
                                                 transport.size(), ", ", operation.Signature(),
                                                 ": ", rule));
}

template <typename Call>
absl::Status CheckRules(const Stream& stream, const Transport& transport, const Call& call,
                        const auto&... label) {
  const std::string_view rule = &stream.device() == &transport.device()
                                    ? BrokenRule(call, transport.rank(), transport.size())
                                    : "the stream belongs to another device";
  return rule.empty() ? absl::OkStatus() : Refusal(transport, OperationOf(call, label...), rule);
}

}  // namespace

absl::Status CheckCall(const Stream& stream, const Transport& transport, const Collective& call,
                       const Label& label) {
  return CheckRules(stream, transport, call, label);
}

absl::Status CheckCall(const Stream& stream, const Transport& transport, const Message& message) {
  return CheckRules(stream, transport, message);
}

absl::StatusOr<Collective> CutIntoPieces(const Transport& transport, View send,
                                         absl::Span<const int64_t> send_counts, View receive,
                                         absl::Span<const int64_t> receive_counts,
                                         const Label& label) {
  Collective call = {.kind = Kind::kAllToAllV, .send = send, .receive = receive};
  std::string rule = BrokenCountRule("send", send, send_counts, transport.size());
  if (rule.empty()) rule = BrokenCountRule("receive", receive, receive_counts, transport.size());
  if (!rule.empty()) return Refusal(transport, OperationOf(call, label), rule);
  // An empty view may be `View{}`, whose type means nothing.
  if (send.empty()) call.send.dtype = receive.dtype;
  if (receive.empty()) call.receive.dtype = call.send.dtype;
  call.pieces = std::make_shared<const Pieces>(CutFront(call.send, send_counts),
                                               CutFront(call.receive, receive_counts));
  return call;
}

}  // namespace shard8::comm
