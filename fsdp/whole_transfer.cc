#include "fsdp/whole_transfer.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"

namespace shard8::fsdp {
namespace {

absl::Status WaitOn(Stream& stream, absl::StatusOr<comm::Future> future) {
  return future.ok() ? future->Wait(stream) : future.status();
}

// Moves the parts between each root and their owners in the root's replica.
absl::Status ExchangeWithRoots(Stream& stream, const comm::Mesh& mesh,
                               absl::Span<const WholeTransfer> transfers, bool scatter) {
  using enum comm::Message::Direction;
  const int shards = mesh.shard->size();
  std::vector<comm::Message> messages;
  const auto add = [&](const WholeTransfer& transfer, bool sends, View view, int peer) {
    if (view.empty()) return;
    messages.push_back(
        {sends ? kSend : kReceive, view, comm::Rank(peer), transfer.place.spec.name});
  };
  for (const WholeTransfer& transfer : transfers) {
    if (transfer.root / shards != mesh.data_rank() / shards) continue;
    const int root = transfer.root % shards;
    if (transfer.root != mesh.data_rank()) {
      add(transfer, !scatter, transfer.own, root);
      continue;
    }
    ABSL_RETURN_IF_ERROR(scatter ? stream.Copy(transfer.InWhole(root), transfer.own)
                                 : stream.Copy(transfer.own, transfer.InWhole(root)));
    for (int owner = 0; owner < shards; ++owner) {
      if (owner != root) add(transfer, scatter, transfer.InWhole(owner), owner);
    }
  }
  return messages.empty() ? absl::OkStatus()
                          : WaitOn(stream, mesh.shard->Exchange(stream, messages));
}

}  // namespace

Interval WholeTransfer::PartOf(int owner) const {
  const LocalSlice slice = SliceOf(place.flat, place.param, owner);
  const int64_t begin = std::max(range.offset, slice.param_offset);
  const int64_t end = std::min(range.offset + range.count, slice.param_offset + slice.count);
  return {begin, std::max<int64_t>(end - begin, 0)};
}

View WholeTransfer::InWhole(int owner) const {
  const Interval part = PartOf(owner);
  return part.count == 0 ? View{} : whole.Slice(part.offset - range.offset, part.count);
}

absl::Status GatherToRoots(Stream& stream, const comm::Mesh& mesh,
                           absl::Span<const WholeTransfer> transfers) {
  return ExchangeWithRoots(stream, mesh, transfers, /*scatter=*/false);
}

absl::Status ScatterFromRoots(Stream& stream, const comm::Mesh& mesh,
                              absl::Span<const WholeTransfer> transfers) {
  ABSL_RETURN_IF_ERROR(ExchangeWithRoots(stream, mesh, transfers, /*scatter=*/true));
  for (const WholeTransfer& transfer : transfers) {
    if (mesh.replicate == nullptr || transfer.own.empty()) continue;
    const comm::Rank replica(transfer.root / mesh.shard->size());
    ABSL_RETURN_IF_ERROR(WaitOn(stream, mesh.replicate->Broadcast(stream, transfer.own, replica,
                                                                  transfer.place.spec.name)));
  }
  return absl::OkStatus();
}

absl::Status GatherToAll(Stream& stream, const comm::Mesh& mesh, const WholeTransfer& transfer) {
  ABSL_RETURN_IF_ERROR(stream.Copy(transfer.own, transfer.InWhole(mesh.shard->rank().value())));
  for (int owner = 0; owner < mesh.shard->size(); ++owner) {
    const View part = transfer.InWhole(owner);
    if (part.empty()) continue;
    ABSL_RETURN_IF_ERROR(WaitOn(
        stream, mesh.shard->Broadcast(stream, part, comm::Rank(owner), transfer.place.spec.name)));
  }
  return absl::OkStatus();
}

}  // namespace shard8::fsdp
