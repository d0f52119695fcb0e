#ifndef SHARD8_COMM_NCCL_NCCL_TRANSPORT_H_
#define SHARD8_COMM_NCCL_NCCL_TRANSPORT_H_

#include <nccl.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <tuple>

#include "comm/nccl/local_group.h"
#include "comm/nccl/supervisor.h"
#include "comm/transport.h"

namespace shard8::comm::nccl {

class NcclTransport final : public Transport {
 public:
  // `local` is null unless all ranks are threads of this process. `checks` matters only for a
  // borrowed communicator.
  NcclTransport(std::shared_ptr<Supervisor> supervisor, Handle handle,
                std::shared_ptr<LocalGroup> local, bool checks = false);
  ~NcclTransport() override { supervisor_->Release(handle_); }

  // Call the first for an empty handle, or the second for one that has a communicator.
  absl::Status Initialize(const ncclUniqueId& id, Rank rank, int size);
  absl::Status ReadPlace();

  Device& device() const override { return supervisor_->device(); }
  Rank rank() const override { return Rank(rank_); }
  int size() const override { return size_; }
  absl::Status status() const override { return supervisor_->status(); }
  Alarm* alarm() const override { return &supervisor_->alarm(); }

  absl::StatusOr<std::unique_ptr<Work>> Start(Stream& stream, const Collective& call,
                                              std::shared_ptr<Record> record) override;
  absl::StatusOr<std::unique_ptr<Work>> Exchange(
      Stream& stream, absl::Span<const Message> messages,
      absl::Span<const std::shared_ptr<Record>> records) override;
  absl::StatusOr<std::unique_ptr<Transport>> Split(int color, int key) override;
  absl::Status Await(Stream& stream) override { return supervisor_->Await(stream); }
  void Abort(const absl::Status& cause) override { supervisor_->Abort(cause); }

 private:
  // Before a call in which NCCL may wait for other ranks on the host.
  void PrepareToBlock();
  absl::Status SplitInto(Handle& child, int color, int key, const Supervisor::Timed& timed);
  // Polls until a new communicator is ready.
  absl::Status AwaitReady(Handle& handle, const Supervisor::Timed& timed);
  absl::StatusOr<std::unique_ptr<Work>> AllToAllV(Stream& stream, const Collective& call,
                                                  std::shared_ptr<Record> record);
  absl::Status ConnectPeers(Stream& stream, absl::Span<const Message> messages,
                            const Supervisor::Timed& exchange);
  absl::Status CompareDirections(Stream& stream, Rank peer, uint8_t own,
                                 const Supervisor::Timed& timed);
  absl::Status Swap(Stream& stream, Rank peer, View out, View in, const Supervisor::Timed& timed);
  absl::StatusOr<std::unique_ptr<Work>> ExchangeInParts(
      Stream& stream, absl::Span<const Message> messages,
      absl::Span<const std::shared_ptr<Record>> records);
  absl::StatusOr<std::unique_ptr<Work>> Enqueue(Stream& stream, Supervisor::Launch launch,
                                                absl::FunctionRef<ncclResult_t()> call);

  std::shared_ptr<Supervisor> supervisor_;
  Handle& handle_;
  Handle* for_pieces_ = nullptr;  // A copy of that communicator, from the first all-to-all-v on.
  std::shared_ptr<LocalGroup> local_;
  int rank_ = 0;
  int size_ = 0;
  int64_t splits_ = 0;
  const bool checks_;
  std::map<Rank, uint8_t> connected_;  // For each peer, a bit for each direction.
  bool all_connected_ = false;
  // Of a borrowed communicator's collectives. NCCL chooses an algorithm by these, and connects each
  // algorithm when it first uses it.
  std::set<std::tuple<Collective::Kind, ReduceOp, DType, int64_t>> known_shapes_;
};

}  // namespace shard8::comm::nccl

#endif  // SHARD8_COMM_NCCL_NCCL_TRANSPORT_H_
