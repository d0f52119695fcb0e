#include "tests/cuda_sim/processes.h"

#include <thread>
#include <vector>

#include "comm/nccl/nccl_communicator.h"
#include "device/cuda/cuda_device.h"
#include "tests/cuda/on_gpus.h"

namespace shard8::testing {
namespace {

ncclConfig_t NonBlockingConfig() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

}  // namespace

void PollToSuccess(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  for (; state == ncclInProgress; std::this_thread::yield()) ncclCommGetAsyncError(comm, &state);
  Expect(state == ncclSuccess);
}

ncclComm_t ConnectOwn(const ncclUniqueId& id, int rank, int size) {
  ncclComm_t comm = nullptr;
  ncclConfig_t config = NonBlockingConfig();
  ncclCommInitRankConfig(&comm, size, id, rank, &config);
  PollToSuccess(comm);
  return comm;
}

ncclComm_t SplitOwn(ncclComm_t parent, int color) {
  ncclComm_t child = nullptr;
  ncclConfig_t config = NonBlockingConfig();
  ncclCommSplit(parent, color, 0, &child, &config);
  PollToSuccess(parent);
  return child;
}

void OnConnectedRanks(int count, const std::function<void(Rank&)>& body,
                      const comm::Options& options) {
  const ncclUniqueId id = Must(comm::nccl::CreateId());
  OnGpus(count, [&](int gpu) {
    const auto device = Must(cuda::CreateDevice({.ordinal = gpu}));
    const auto ranks = Must(comm::nccl::Connect(*device, id, comm::Rank(gpu), count, options));
    Rank rank(*ranks);
    body(rank);
  });
}

void OnBorrowedRanks(int count, const std::function<void(Rank&)>& body) {
  const ncclUniqueId id = Must(comm::nccl::CreateId());
  std::vector<ncclComm_t> comms(count);
  OnGpus(count, [&](int gpu) { comms[gpu] = ConnectOwn(id, gpu, count); });
  const std::vector<OwnCommunicator> owned(comms.begin(), comms.end());
  std::vector<std::unique_ptr<Device>> gpus(count);
  std::vector<Device*> devices(count);
  for (int gpu = 0; gpu < count; ++gpu) {
    devices[gpu] = (gpus[gpu] = Must(cuda::CreateDevice({.ordinal = gpu}))).get();
  }
  auto borrowed = Must(comm::nccl::BorrowAll(devices, comms));
  OnGpus(count, [&](int gpu) {
    const auto ranks = std::move(borrowed[gpu]);
    Rank rank(*ranks);
    body(rank);
  });
}

void OnOwnCommunicators(int count, const std::function<void(Device&, ncclComm_t, int)>& body) {
  const ncclUniqueId id = Must(comm::nccl::CreateId());
  // They outlive all ranks, since an abort drops any send that a peer has yet to receive.
  std::vector<OwnCommunicator> comms(count);
  OnGpus(count, [&](int gpu) {
    comms[gpu].reset(ConnectOwn(id, gpu, count));
    body(*Must(cuda::CreateDevice({.ordinal = gpu})), comms[gpu].get(), gpu);
  });
}

}  // namespace shard8::testing
