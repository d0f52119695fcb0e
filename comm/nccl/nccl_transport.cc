#include "comm/nccl/nccl_transport.h"

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/kernels.h"
#include "device/cuda/cuda_device.h"

namespace shard8::comm::nccl {
namespace {

constexpr size_t kMaxKnownShapes = 4096;  // Against sizes that never repeat.
constexpr uint8_t kSending = 1, kReceiving = 2, kBothWays = kSending | kReceiving;

// Only reductions need a type. All else travels as bytes.
ncclDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return ncclFloat32;
    case DType::kBF16:
      return ncclBfloat16;
    case DType::kF16:
      return ncclFloat16;
    case DType::kU32:
      return ncclUint32;
    case DType::kU64:
      return ncclUint64;
    default:
      return ncclUint8;
  }
}

ncclConfig_t NonBlocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

ncclResult_t Issue(const Collective& call, int size, ncclComm_t comm, cudaStream_t stream) {
  const View send = call.send, receive = call.receive;
  const ncclRedOp_t reduction = call.op == ReduceOp::kSum ? ncclSum : ncclMax;
  switch (call.kind) {
    case Collective::Kind::kAllGather:
      return ncclAllGather(send.data, receive.data, send.bytes(), ncclUint8, comm, stream);
    case Collective::Kind::kReduceScatter:
      return ncclReduceScatter(send.data, receive.data, receive.count, TypeOf(send.dtype),
                               reduction, comm, stream);
    case Collective::Kind::kAllReduce:
      return ncclAllReduce(send.data, receive.data, send.count, TypeOf(send.dtype), reduction, comm,
                           stream);
    case Collective::Kind::kBroadcast:
      return ncclBroadcast(send.data, receive.data, send.bytes(), ncclUint8, call.root.value(),
                           comm, stream);
    case Collective::Kind::kAllToAllV:
      return ncclInvalidUsage;  // It travels as messages.
    case Collective::Kind::kAllToAll:
      break;
  }
  return ncclAlltoAll(send.data, receive.data, send.bytes() / size, ncclUint8, comm, stream);
}

ncclResult_t Issue(absl::Span<const Message> messages, ncclComm_t comm, cudaStream_t stream) {
  ncclResult_t result = ncclGroupStart();
  if (result != ncclSuccess) return result;
  for (const auto& [direction, view, peer, label] : messages) {
    result = direction == Message::Direction::kSend
                 ? ncclSend(view.data, view.bytes(), ncclUint8, peer.value(), comm, stream)
                 : ncclRecv(view.data, view.bytes(), ncclUint8, peer.value(), comm, stream);
    if (result != ncclSuccess && result != ncclInProgress) break;
  }
  const ncclResult_t ended = ncclGroupEnd();
  return result == ncclSuccess || result == ncclInProgress ? ended : result;
}

class NcclWork final : public Work {
 public:
  NcclWork(std::shared_ptr<Supervisor> supervisor, std::shared_ptr<Event> done)
      : supervisor_(std::move(supervisor)), done_(std::move(done)) {}

  absl::Status Wait(Stream& stream) override {
    ABSL_RETURN_IF_ERROR(stream.WaitFor(*done_));
    return supervisor_->status();
  }

 private:
  std::shared_ptr<Supervisor> supervisor_;
  std::shared_ptr<Event> done_;
};

std::string SignatureOf(absl::Span<const std::shared_ptr<Record>> records) {
  return absl::StrJoin(records, " and ", [](std::string* out, const auto& record) {
    out->append(record->operation.Signature());
  });
}

}  // namespace

NcclTransport::NcclTransport(std::shared_ptr<Supervisor> supervisor, Handle handle,
                             std::shared_ptr<LocalGroup> local, bool checks)
    : supervisor_(std::move(supervisor)),
      handle_(supervisor_->Add(handle)),
      local_(std::move(local)),
      checks_(checks) {}

absl::Status NcclTransport::Initialize(const ncclUniqueId& id, Rank rank, int size) {
  ncclConfig_t config = NonBlocking();
  ABSL_RETURN_IF_ERROR(supervisor_->Call(handle_, supervisor_->StartTimeout("connecting"), [&] {
    return ncclCommInitRankConfig(&handle_.comm, size, id, rank.value(), &config);
  }));
  return ReadPlace();
}

absl::Status NcclTransport::AwaitReady(Handle& handle, const Supervisor::Timed& timed) {
  return supervisor_->Call(handle, timed, [&] {
    handle.awaits_split = false;
    return ncclSuccess;
  });
}

absl::Status NcclTransport::ReadPlace() {
  const Supervisor::Timed timed = supervisor_->StartTimeout("connecting");
  ABSL_RETURN_IF_ERROR(AwaitReady(handle_, timed));
  return supervisor_->Call(handle_, timed, [&] {
    const ncclResult_t result = ncclCommUserRank(handle_.comm, &rank_);
    return result == ncclSuccess ? ncclCommCount(handle_.comm, &size_) : result;
  });
}

// A borrowed communicator cannot be revoked during a call. If one were stuck behind work that waits
// for the same absent peer, nothing of ours could free the GPU.
void NcclTransport::PrepareToBlock() {
  if (!handle_.owned) supervisor_->WaitForOperations();
}

absl::StatusOr<std::unique_ptr<Work>> NcclTransport::Start(Stream& stream, const Collective& call,
                                                           std::shared_ptr<Record> record) {
  if (call.kind == Collective::Kind::kAllToAllV) return AllToAllV(stream, call, std::move(record));
  // NCCL can only multiply first, which rounds differently.
  if (call.divisor != 1 && !call.send.empty()) {
    ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(device()));
    ABSL_RETURN_IF_ERROR(
        kernels->Reduce(stream, {call.send.data}, ReduceOp::kSum, call.divisor, call.send));
  }
  Supervisor::Timed timed = supervisor_->StartTimeout(SignatureOf({record}));
  all_connected_ |= call.kind == Collective::Kind::kAllToAll && !call.send.empty();
  if (known_shapes_.size() == kMaxKnownShapes) known_shapes_.clear();
  if (!handle_.owned &&
      known_shapes_.emplace(call.kind, call.op, call.send.dtype, call.send.count).second) {
    PrepareToBlock();
  }
  return Enqueue(stream,
                 {std::move(timed), {std::move(record)}, local_ ? &local_->collectives() : nullptr},
                 [&] { return Issue(call, size_, handle_.comm, cuda::NativeStream(stream)); });
}

// NCCL's messages have no tags, and a `Send` that it has buffered would be taken for a piece. So
// the pieces have a communicator of their own. Empty ones travel too: the first call then connects
// all peers, with one grouping on all ranks, and no later call blocks or allocates for a new peer.
absl::StatusOr<std::unique_ptr<Work>> NcclTransport::AllToAllV(Stream& stream,
                                                               const Collective& call,
                                                               std::shared_ptr<Record> record) {
  Supervisor::Timed timed = supervisor_->StartTimeout(SignatureOf({record}));
  if (for_pieces_ == nullptr && size_ > 1) {
    for_pieces_ = &supervisor_->Add({.awaits_split = true});
    ABSL_RETURN_IF_ERROR(SplitInto(*for_pieces_, 0, rank_, timed));
    ABSL_RETURN_IF_ERROR(AwaitReady(*for_pieces_, timed));
  }
  std::vector<Message> messages;
  messages.reserve(2 * static_cast<size_t>(size_));
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    messages.push_back({Message::Direction::kSend, call.pieces->send[peer], Rank(peer)});
    messages.push_back({Message::Direction::kReceive, call.pieces->receive[peer], Rank(peer)});
  }
  ABSL_RETURN_IF_ERROR(stream.Copy(call.pieces->send[rank_], call.pieces->receive[rank_]));
  Handle& handle = size_ > 1 ? *for_pieces_ : handle_;
  ABSL_ASSIGN_OR_RETURN(
      auto done,
      supervisor_->Enqueue(
          handle, stream,
          {std::move(timed), {std::move(record)}, local_ ? &local_->collectives() : nullptr},
          [&] { return Issue(messages, handle.comm, cuda::NativeStream(stream)); }));
  return std::make_unique<NcclWork>(supervisor_, std::move(done));
}

absl::StatusOr<std::unique_ptr<Work>> NcclTransport::Exchange(
    Stream& stream, absl::Span<const Message> messages,
    absl::Span<const std::shared_ptr<Record>> records) {
  if (local_ != nullptr && !messages.empty()) return ExchangeInParts(stream, messages, records);
  Supervisor::Timed timed = supervisor_->StartTimeout(SignatureOf(records));
  ABSL_RETURN_IF_ERROR(ConnectPeers(stream, messages, timed));
  return Enqueue(stream, {std::move(timed), {records.begin(), records.end()}},
                 [&] { return Issue(messages, handle_.comm, cuda::NativeStream(stream)); });
}

// NCCL connects a peer in the first transfer in each direction, and fails unless both sides group
// theirs alike. So each pair begins with an empty swap. Taking the peers in rising order keeps the
// ranks of a ring from waiting for each other in a circle.
//
// The peer of a borrowed communicator may use NCCL directly, and would take a swap for a message.
absl::Status NcclTransport::ConnectPeers(Stream& stream, absl::Span<const Message> messages,
                                         const Supervisor::Timed& exchange) {
  if (all_connected_) return absl::OkStatus();
  std::map<Rank, uint8_t> missing;
  for (const Message& message : messages) {
    const uint8_t own = message.direction == Message::Direction::kSend ? kSending : kReceiving;
    if ((connected_[message.peer] & own) == 0) missing[message.peer] |= own;
  }
  for (const auto& [peer, directions] : missing) {
    const Supervisor::Timed timed = {
        absl::StrCat("connecting to rank ", peer, " for the first ", exchange.what),
        exchange.deadline};
    PrepareToBlock();
    if (handle_.owned) {
      ABSL_RETURN_IF_ERROR(Swap(stream, peer, {}, {}, timed));
    } else if (checks_) {
      const absl::Status alike = CompareDirections(stream, peer, directions, timed);
      alarm()->Raise(alike);
      ABSL_RETURN_IF_ERROR(alike);
    }
    connected_[peer] |= handle_.owned ? kBothWays : directions;
  }
  return absl::OkStatus();
}

absl::Status NcclTransport::CompareDirections(Stream& stream, Rank peer, uint8_t own,
                                              const Supervisor::Timed& timed) {
  ABSL_ASSIGN_OR_RETURN(const Buffer buffer, device().Allocate(DType::kU8, 2, Purpose::kWorkspace));
  const View out = buffer.view().First(1), in = buffer.view().Slice(1, 1);
  uint8_t theirs = 0;
  ABSL_RETURN_IF_ERROR(stream.Upload(&own, out));
  ABSL_RETURN_IF_ERROR(Swap(stream, peer, out, in, timed));
  ABSL_RETURN_IF_ERROR(stream.Download(in, &theirs));
  ABSL_RETURN_IF_ERROR(status());
  if (theirs == (own == kBothWays ? own : own ^ kBothWays)) return absl::OkStatus();
  constexpr std::array kVerbs = {"does nothing", "sends", "receives", "sends and receives"};
  return absl::FailedPreconditionError(absl::StrCat(
      "ranks of a borrowed NCCL communicator must group their first transfers alike, but rank ",
      rank_, " ", kVerbs[own], " where rank ", peer, " ", kVerbs[theirs & kBothWays],
      "; an AllToAll beforehand lifts this rule"));
}

absl::Status NcclTransport::Swap(Stream& stream, Rank peer, View out, View in,
                                 const Supervisor::Timed& timed) {
  using enum Message::Direction;
  const auto issue = [&] {
    return Issue({{kSend, out, peer}, {kReceive, in, peer}}, handle_.comm,
                 cuda::NativeStream(stream));
  };
  return Enqueue(stream, {timed}, issue).status();
}

// Both ranks of a part group its messages alike, so they need no `ConnectPeers`.
absl::StatusOr<std::unique_ptr<Work>> NcclTransport::ExchangeInParts(
    Stream& stream, absl::Span<const Message> messages,
    absl::Span<const std::shared_ptr<Record>> records) {
  ABSL_RETURN_IF_ERROR(status());
  const Supervisor::Timed timed = supervisor_->StartTimeout(SignatureOf(records));
  const auto keep_waiting = [&] { return supervisor_->CheckTimeout(timed); };
  local_->Offer(rank(), messages);
  std::unique_ptr<Work> last;  // It follows the other parts on the stream.
  for (size_t issued = 0; issued < messages.size();) {
    ABSL_ASSIGN_OR_RETURN(const LocalGroup::Part part, local_->TakePart(rank(), keep_waiting));
    std::vector<Message> some;
    Supervisor::Launch launch = {.timed = timed, .barrier = part.barrier.get()};
    for (const int index : part.messages) {
      some.push_back(messages[index]);
      launch.records.push_back(records[index]);
    }
    const auto issue = [&] { return Issue(some, handle_.comm, cuda::NativeStream(stream)); };
    ABSL_ASSIGN_OR_RETURN(last, Enqueue(stream, std::move(launch), issue));
    issued += some.size();
  }
  return last;
}

absl::Status NcclTransport::SplitInto(Handle& child, int color, int key,
                                      const Supervisor::Timed& timed) {
  ncclConfig_t config = NonBlocking();
  PrepareToBlock();
  return supervisor_->Call(handle_, timed, [&] {
    return ncclCommSplit(handle_.comm, color, key, &child.comm, &config);
  });
}

absl::StatusOr<std::unique_ptr<Transport>> NcclTransport::Split(int color, int key) {
  auto child = std::make_unique<NcclTransport>(supervisor_, Handle{.awaits_split = true}, nullptr);
  // With NCCL_SPLIT_NOCOLOR, NCCL 2.28 crashes if the split fails. Those ranks get a spare color.
  ABSL_RETURN_IF_ERROR(SplitInto(child->handle_, color < 0 ? kMaxColor + 1 : color, key,
                                 supervisor_->StartTimeout("split")));
  ABSL_RETURN_IF_ERROR(child->ReadPlace());
  const int64_t split = splits_++;
  if (color < 0) return nullptr;
  if (local_ != nullptr) child->local_ = local_->Child(split, color, child->size_);
  return child;
}

absl::StatusOr<std::unique_ptr<Work>> NcclTransport::Enqueue(
    Stream& stream, Supervisor::Launch launch, absl::FunctionRef<ncclResult_t()> call) {
  ABSL_ASSIGN_OR_RETURN(auto done, supervisor_->Enqueue(handle_, stream, std::move(launch), call));
  return std::make_unique<NcclWork>(supervisor_, std::move(done));
}

}  // namespace shard8::comm::nccl
