#include "comm/nccl/nccl_communicator.h"

#include <set>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/kernels.h"
#include "comm/nccl/supervisor.h"
#include "comm/start_thread.h"
#include "comm/transport.h"
#include "device/cuda/cuda_device.h"

namespace shard8::comm::nccl {
namespace {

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
  const auto& [kind, send, receive, op, root, divisor] = call;
  const ncclRedOp_t reduction = op == ReduceOp::kSum ? ncclSum : ncclMax;
  switch (kind) {
    case Collective::Kind::kAllGather:
      return ncclAllGather(send.data, receive.data, send.bytes(), ncclUint8, comm, stream);
    case Collective::Kind::kReduceScatter:
      return ncclReduceScatter(send.data, receive.data, receive.count, TypeOf(send.dtype),
                               reduction, comm, stream);
    case Collective::Kind::kAllReduce:
      return ncclAllReduce(send.data, receive.data, send.count, TypeOf(send.dtype), reduction, comm,
                           stream);
    case Collective::Kind::kBroadcast:
      return ncclBroadcast(send.data, receive.data, send.bytes(), ncclUint8, root.value(), comm,
                           stream);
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

class NcclTransport final : public Transport {
 public:
  NcclTransport(std::shared_ptr<Supervisor> supervisor, Handle handle)
      : supervisor_(std::move(supervisor)), handle_(supervisor_->Add(handle)) {}
  ~NcclTransport() override { supervisor_->Release(handle_); }

  absl::Status Initialize(const ncclUniqueId& id, Rank rank, int size) {
    ncclConfig_t config = NonBlocking();
    ABSL_RETURN_IF_ERROR(supervisor_->Call(handle_, "connecting", [&] {
      return ncclCommInitRankConfig(&handle_.comm, size, id, rank.value(), &config);
    }));
    return ReadPlace();
  }

  absl::Status ReadPlace() {
    // Polls until a split's communicator is ready.
    ABSL_RETURN_IF_ERROR(supervisor_->Call(handle_, "connecting", [&] {
      handle_.awaits_split = false;
      return ncclSuccess;
    }));
    return supervisor_->Call(handle_, "connecting", [&] {
      const ncclResult_t result = ncclCommUserRank(handle_.comm, &rank_);
      return result == ncclSuccess ? ncclCommCount(handle_.comm, &size_) : result;
    });
  }

  Device& device() const override { return supervisor_->device(); }
  Rank rank() const override { return Rank(rank_); }
  int size() const override { return size_; }
  absl::Status status() const override { return supervisor_->status(); }

  absl::StatusOr<std::unique_ptr<Work>> Start(Stream& stream, const Collective& call,
                                              std::shared_ptr<Record> record) override {
    // NCCL can only multiply first, which rounds differently.
    if (call.divisor != 1 && !call.send.empty()) {
      ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(device()));
      ABSL_RETURN_IF_ERROR(
          kernels->Reduce(stream, {call.send.data}, ReduceOp::kSum, call.divisor, call.send));
    }
    return Enqueue(stream, {std::move(record)},
                   [&] { return Issue(call, size_, handle_.comm, cuda::NativeStream(stream)); });
  }

  absl::StatusOr<std::unique_ptr<Work>> Exchange(
      Stream& stream, absl::Span<const Message> messages,
      absl::Span<const std::shared_ptr<Record>> records) override {
    return Enqueue(stream, records,
                   [&] { return Issue(messages, handle_.comm, cuda::NativeStream(stream)); });
  }

  absl::StatusOr<std::unique_ptr<Transport>> Split(int color, int key) override {
    auto child = std::make_unique<NcclTransport>(supervisor_, Handle{.awaits_split = true});
    ncclConfig_t config = NonBlocking();
    // With NCCL_SPLIT_NOCOLOR, NCCL 2.28 crashes if the split fails. Those ranks get a spare color.
    ABSL_RETURN_IF_ERROR(supervisor_->Call(handle_, "split", [&] {
      return ncclCommSplit(handle_.comm, color < 0 ? kMaxColor + 1 : color, key,
                           &child->handle_.comm, &config);
    }));
    ABSL_RETURN_IF_ERROR(child->ReadPlace());
    if (color < 0) return nullptr;
    return child;
  }

  absl::Status Await(Stream& stream) override { return supervisor_->Await(stream); }

  void Abort(const absl::Status& cause) override { supervisor_->Abort(cause); }

 private:
  absl::StatusOr<std::unique_ptr<Work>> Enqueue(Stream& stream,
                                                absl::Span<const std::shared_ptr<Record>> records,
                                                absl::FunctionRef<ncclResult_t()> call) {
    ABSL_ASSIGN_OR_RETURN(auto done, supervisor_->Enqueue(handle_, stream, records, call));
    return std::make_unique<NcclWork>(supervisor_, std::move(done));
  }

  std::shared_ptr<Supervisor> supervisor_;
  Handle& handle_;
  int rank_ = 0;
  int size_ = 0;
};

absl::Status Check(const Device* device, const Options& options) {
  if (device != nullptr && device->kind() == DeviceKind::kCuda) return CheckOptions(options);
  return absl::InvalidArgumentError("NCCL needs a CUDA device for each rank");
}

absl::StatusOr<std::unique_ptr<Communicator>> ConnectRank(Device& device, const ncclUniqueId& id,
                                                          Rank rank, int size,
                                                          const Options& options,
                                                          std::shared_ptr<Alarm> alarm) {
  auto transport = std::make_unique<NcclTransport>(
      std::make_shared<Supervisor>(device, rank, options.timeout, std::move(alarm)), Handle{});
  ABSL_RETURN_IF_ERROR(transport->Initialize(id, rank, size));
  return std::make_unique<Communicator>(std::move(transport), options);
}

}  // namespace

absl::StatusOr<ncclUniqueId> CreateId() {
  ncclUniqueId id = {};
  const ncclResult_t result = ncclGetUniqueId(&id);
  if (result == ncclSuccess) return id;
  return absl::InternalError(
      absl::StrCat("cannot create an NCCL id: ", ncclGetErrorString(result)));
}

absl::StatusOr<std::unique_ptr<Communicator>> Connect(Device& device, const ncclUniqueId& id,
                                                      Rank rank, int size, const Options& options) {
  ABSL_RETURN_IF_ERROR(Check(&device, options));
  if (rank.value() < 0 || rank.value() >= size) {
    return absl::InvalidArgumentError(absl::StrCat("there is no rank ", rank, " among ", size));
  }
  return ConnectRank(device, id, rank, size, options, std::make_shared<Alarm>());
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateCommunicators(
    absl::Span<Device* const> devices, const Options& options) {
  std::set<int> gpus;
  for (const Device* device : devices) {
    ABSL_RETURN_IF_ERROR(Check(device, options));
    gpus.insert(device->ordinal());
  }
  if (devices.empty() || gpus.size() != devices.size()) {
    return absl::InvalidArgumentError(
        "NCCL needs a GPU for each rank; ranks can share one through comm/threads");
  }
  ABSL_ASSIGN_OR_RETURN(const ncclUniqueId id, CreateId());
  const auto size = static_cast<int>(devices.size());
  const auto alarm = std::make_shared<Alarm>();
  std::vector<std::unique_ptr<Communicator>> communicators(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    alarm->Raise(StartThread(threads[rank], [&, rank] {
      auto connected = ConnectRank(*devices[rank], id, Rank(rank), size, options, alarm);
      alarm->Raise(connected.status());
      if (connected.ok()) communicators[rank] = *std::move(connected);
    }));
  }
  threads.clear();
  ABSL_RETURN_IF_ERROR(alarm->status());
  return communicators;
}

absl::StatusOr<std::unique_ptr<Communicator>> Borrow(Device& device, ncclComm_t comm,
                                                     const Options& options) {
  ABSL_RETURN_IF_ERROR(Check(&device, options));
  int ordinal = -1;
  int rank = 0;
  if (comm == nullptr || ncclCommCuDevice(comm, &ordinal) != ncclSuccess ||
      ordinal != device.ordinal() || ncclCommUserRank(comm, &rank) != ncclSuccess) {
    return absl::InvalidArgumentError(
        absl::StrCat("the NCCL communicator is not a ready one on GPU ", device.ordinal()));
  }
  auto transport = std::make_unique<NcclTransport>(
      std::make_shared<Supervisor>(device, Rank(rank), options.timeout, std::make_shared<Alarm>()),
      Handle{comm, /*owned=*/false});
  ABSL_RETURN_IF_ERROR(transport->ReadPlace());
  return std::make_unique<Communicator>(std::move(transport), options);
}

}  // namespace shard8::comm::nccl
