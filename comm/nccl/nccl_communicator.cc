#include "comm/nccl/nccl_communicator.h"

#include <set>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "comm/nccl/nccl_transport.h"
#include "comm/start_thread.h"

namespace shard8::comm::nccl {
namespace {

absl::Status Check(const Device* device, const Options& options) {
  if (device != nullptr && device->kind() == DeviceKind::kCuda) return CheckOptions(options);
  return absl::InvalidArgumentError("NCCL needs a CUDA device for each rank");
}

absl::Status CheckOneGpuEach(absl::Span<Device* const> devices, const Options& options) {
  std::set<int> gpus;
  for (const Device* device : devices) {
    ABSL_RETURN_IF_ERROR(Check(device, options));
    gpus.insert(device->ordinal());
  }
  if (!devices.empty() && gpus.size() == devices.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "NCCL needs a GPU for each rank; ranks can share one through comm/threads");
}

// What the ranks in this process share.
struct Process {
  std::unique_ptr<NcclTransport> NewTransport(Device& device, Rank rank, Handle handle,
                                              const Options& options) const {
    return std::make_unique<NcclTransport>(
        std::make_shared<Supervisor>(device, rank, options.timeout, alarm), handle, local,
        options.check_collectives);
  }

  std::shared_ptr<LocalGroup> local;
  std::shared_ptr<Alarm> alarm = std::make_shared<Alarm>();
};

absl::StatusOr<std::unique_ptr<Communicator>> ConnectRank(Device& device, const ncclUniqueId& id,
                                                          Rank rank, int size,
                                                          const Options& options,
                                                          const Process& process) {
  auto transport = process.NewTransport(device, rank, {}, options);
  ABSL_RETURN_IF_ERROR(transport->Initialize(id, rank, size));
  return std::make_unique<Communicator>(std::move(transport), options);
}

absl::StatusOr<std::unique_ptr<Communicator>> BorrowRank(Device& device, ncclComm_t comm,
                                                         const Options& options,
                                                         const Process& process) {
  int ordinal = -1;
  int rank = 0;
  if (comm == nullptr || ncclCommCuDevice(comm, &ordinal) != ncclSuccess ||
      ordinal != device.ordinal() || ncclCommUserRank(comm, &rank) != ncclSuccess) {
    return absl::InvalidArgumentError(
        absl::StrCat("the NCCL communicator is not a ready one on GPU ", device.ordinal()));
  }
  auto transport = process.NewTransport(device, Rank(rank), {comm, /*owned=*/false}, options);
  ABSL_RETURN_IF_ERROR(transport->ReadPlace());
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
  return ConnectRank(device, id, rank, size, options, {});
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateCommunicators(
    absl::Span<Device* const> devices, const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckOneGpuEach(devices, options));
  ABSL_ASSIGN_OR_RETURN(const ncclUniqueId id, CreateId());
  const auto size = static_cast<int>(devices.size());
  const Process process = {std::make_shared<LocalGroup>(size)};
  std::vector<std::unique_ptr<Communicator>> communicators(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    process.alarm->Raise(StartThread(threads[rank], [&, rank] {
      auto connected = ConnectRank(*devices[rank], id, Rank(rank), size, options, process);
      process.alarm->Raise(connected.status());
      if (connected.ok()) communicators[rank] = *std::move(connected);
    }));
  }
  threads.clear();
  ABSL_RETURN_IF_ERROR(process.alarm->status());
  return communicators;
}

absl::StatusOr<std::unique_ptr<Communicator>> Borrow(Device& device, ncclComm_t comm,
                                                     const Options& options) {
  ABSL_RETURN_IF_ERROR(Check(&device, options));
  return BorrowRank(device, comm, options, {});
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> BorrowAll(
    absl::Span<Device* const> devices, absl::Span<const ncclComm_t> comms, const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckOneGpuEach(devices, options));
  const auto size = static_cast<int>(devices.size());
  if (comms.size() != devices.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat(size, " devices need as many NCCL communicators, not ", comms.size()));
  }
  const Process process = {std::make_shared<LocalGroup>(size)};
  std::vector<std::unique_ptr<Communicator>> communicators(size);
  for (int rank = 0; rank < size; ++rank) {
    ABSL_ASSIGN_OR_RETURN(communicators[rank],
                          BorrowRank(*devices[rank], comms[rank], options, process));
    const Communicator& borrowed = *communicators[rank];
    if (borrowed.rank() == Rank(rank) && borrowed.size() == size) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("BorrowAll needs all ranks of a communicator in order, but number ", rank,
                     " of ", size, " is rank ", borrowed.rank(), " of ", borrowed.size()));
  }
  return communicators;
}

}  // namespace shard8::comm::nccl
