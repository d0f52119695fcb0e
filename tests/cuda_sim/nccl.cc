// NCCL's calls on the host. One on a non-blocking communicator may take effect only when polled.

#include <nccl.h>

#include <cstring>
#include <functional>
#include <set>
#include <thread>
#include <utility>

#include "tests/cuda_sim/machine.h"
#include "tests/cuda_sim/nccl_connections.h"
#include "tests/cuda_sim/nccl_operations.h"

using namespace shard8::sim;

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<Member> member;
  bool blocking = false;
  std::function<bool()> pending;  // Returns true when the call is complete.
  std::thread::id caller;
  bool has_job = false;  // From a call that went to the background, until it polls as a success.
  int foreign_polls = 0;
  int64_t splits = 0;
  ncclComm_t* child = nullptr;  // Where the split in progress will write its result.
};

namespace {

struct Arrival {
  int color = 0;
  int key = 0;
  int rank = 0;
  int gpu = 0;
};

// The ranks that have called an initialisation or a split.
struct Gathering {
  std::vector<Arrival> arrivals;
  std::map<int, std::shared_ptr<Clique>> cliques;
};

// By unique id, or by parent and the number of the split.
using Place = std::pair<std::shared_ptr<Clique>, int64_t>;
std::map<Place, std::shared_ptr<Gathering>> gatherings;
int64_t ids = 0;
thread_local int group_depth = 0;
thread_local std::vector<Call> group_calls;
thread_local ncclComm_t group_comm = nullptr;

ncclResult_t Defer(Lock& lock, ncclComm_t comm, std::function<bool()> finish) {
  if (comm->blocking) {
    lock.RunUntil([&, done = false]() mutable { return done = done || finish(); });
  }
  if (comm->blocking || (Random() % 2 == 0 && finish())) return comm->member->error;
  comm->pending = std::move(finish);
  comm->has_job = true;
  comm->foreign_polls = 0;
  comm->caller = std::this_thread::get_id();
  return ncclInProgress;
}

// Returns a function that fills in `member` once all `size` ranks have arrived.
std::function<bool(Member&)> Arrive(const Place& place, size_t size, Arrival own) {
  if (!gatherings.contains(place)) gatherings[place] = std::make_shared<Gathering>();
  const std::shared_ptr<Gathering> gathering = gatherings[place];
  gathering->arrivals.push_back(own);
  if (gathering->arrivals.size() == size) gatherings.erase(place);
  return [=](Member& member) {
    if (gathering->arrivals.size() < size) return false;
    std::set<int> gpus;
    int count = 0;
    member = {.gpu = own.gpu};
    for (const Arrival& other : gathering->arrivals) {
      if (other.color != own.color) continue;
      ++count;
      gpus.insert(other.gpu);
      if (std::pair(other.key, other.rank) < std::pair(own.key, own.rank)) ++member.rank;
    }
    member.clique =
        gathering->cliques.emplace(own.color, std::make_shared<Clique>(count)).first->second;
    member.clique->gpus[member.rank] = own.gpu;
    if (std::ssize(gpus) != count) member.error = ncclInvalidUsage;
    return true;
  };
}

ncclResult_t Flush(Lock& lock) {
  if (group_depth > 0 || group_calls.empty()) return ncclSuccess;
  const std::vector<Call> calls = std::exchange(group_calls, {});
  return Defer(lock, group_comm, [calls, connect = StartConnecting(calls)] {
    Member& member = *calls.front().member;
    if (!connect() || DriverIsLocked(member.gpu)) return false;
    if (member.error == ncclSuccess && QueueKernel(calls) != cudaSuccess) {
      member.error = ncclUnhandledCudaError;
    }
    return true;
  });
}

ncclResult_t Issue(ncclComm_t comm, Call call) {
  Lock lock;
  if (comm->pending || comm->member->stopped) return ncclInvalidUsage;
  if (comm->member->error != ncclSuccess) return comm->member->error;
  call.member = comm->member;
  if (!IsValid(call)) return ncclInvalidArgument;
  group_comm = comm;
  group_calls.push_back(std::move(call));
  return Flush(lock);
}

void Stop(ncclComm_t comm) {
  comm->member->stopped = true;
  comm->pending = nullptr;
  if (comm->member->clique != nullptr) comm->member->clique->unmatched.clear();
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  if (result == ncclUnhandledCudaError) return "unhandled cuda error";
  if (result == ncclInternalError) return "internal error";
  return result == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

const char* ncclGetLastError(ncclComm_t comm) {
  const Lock lock;
  return comm == nullptr ? "" : comm->member->warning;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Lock lock;
  std::memcpy(id->internal, &++ids, sizeof(ids));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Lock lock;
  int64_t number = 0;
  std::memcpy(&number, id.internal, sizeof(number));
  const auto member = std::make_shared<Member>();
  *comm = new ncclComm{member, config->blocking != 0};
  const auto join = Arrive({nullptr, number}, size, {.rank = rank, .gpu = CurrentGpu()});
  return Defer(lock, *comm, [=] { return join(*member); });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  Lock lock;
  if (comm->pending) return ncclInvalidUsage;
  const Member& parent = *comm->member;
  const auto join = Arrive({parent.clique, comm->splits++}, parent.clique->size,
                           {color, key, parent.rank, parent.gpu});
  *child = nullptr;
  comm->child = child;
  return Defer(lock, comm, [=, blocking = config->blocking != 0] {
    const auto member = std::make_shared<Member>();
    if (!join(*member)) return false;
    comm->child = nullptr;
    if (color != NCCL_SPLIT_NOCOLOR) *child = new ncclComm{member, blocking};
    return true;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Lock lock;
  // A watchdog's few polls do not complete a call, or they would hide a caller that forgot to poll.
  if (comm->pending &&
      (comm->caller == std::this_thread::get_id() || ++comm->foreign_polls > 100) &&
      Random() % 2 == 0 && comm->pending()) {
    comm->pending = nullptr;
  }
  *state = comm->pending ? ncclInProgress : comm->member->error;
  if (*state == ncclSuccess) comm->has_job = false;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  const Lock lock;
  if (comm->pending) return ncclInvalidUsage;
  *size = comm->member->clique->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  const Lock lock;
  *rank = comm->member->rank;
  return comm->pending ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) {
  const Lock lock;
  *gpu = comm->member->gpu;
  return comm->pending ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Lock lock;
  return comm->pending ? ncclInvalidUsage : Defer(lock, comm, [] { return true; });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*flags*/) {
  Lock lock;
  if (comm->has_job) Fault("revoking an NCCL communicator during a call reads freed memory");
  Stop(comm);
  comm->member->error = ncclSuccess;
  // Never at once, so that a caller which does not poll is always caught.
  return Defer(lock, comm, [comm, polls = 0]() mutable { return comm->blocking || ++polls > 1; });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Lock lock;
  Stop(comm);
  // As the job of a split that is cut short does.
  if (comm->child != nullptr) *comm->child = nullptr;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Lock lock;
  if (comm->pending) Fault("an NCCL communicator was destroyed during a call");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Lock lock;
  --group_depth;
  return Flush(lock);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kAllGather, send, receive, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kReduceScatter, send, receive, count, type, op, 0, stream});
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kAllReduce, send, receive, count, type, op, 0, stream});
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kBroadcast, send, receive, count, type, ncclSum, root, stream});
}

ncclResult_t ncclAlltoAll(const void* send, void* receive, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kAllToAll, send, receive, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kSend, send, nullptr, count, type, ncclSum, peer, stream});
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Issue(comm, {{}, Kind::kReceive, nullptr, receive, count, type, ncclSum, peer, stream});
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
